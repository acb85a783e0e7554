//! All that the limiter links from the C library. `carrier/build.rs` must list each name too.

use core::ffi::{c_char, c_int, c_long, c_uint, c_void};

pub const RTLD_LAZY: c_int = 1;
pub const RTLD_NOLOAD: c_int = 4;
pub const RTLD_DEFAULT: *mut c_void = core::ptr::null_mut();
pub const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

pub const O_RDWR: c_int = 2;
pub const O_CREAT: c_int = 0o100;
pub const O_CLOEXEC: c_int = 0o2_000_000;
pub const SEEK_SET: c_int = 0;
pub const SEEK_CUR: c_int = 1;
pub const SEEK_END: c_int = 2;
pub const PROT_READ: c_int = 1;
pub const PROT_READ_WRITE: c_int = 3;
pub const MAP_SHARED: c_int = 1;
pub const MADV_DONTFORK: c_int = 10;
pub const F_OFD_SETLK: c_int = 37;
pub const F_WRLCK: i16 = 1;
pub const SIG_SETMASK: c_int = 2;
pub const CLOCK_REALTIME: c_int = 0;
pub const CLOCK_MONOTONIC: c_int = 1;
pub const CLOCK_MONOTONIC_COARSE: c_int = 6;
pub const AT_PAGESZ: usize = 6;
pub const SYS_FUTEX: c_long = if cfg!(target_arch = "x86_64") { 202 } else { 98 };
pub const FUTEX_WAIT_PRIVATE: c_int = 128;
pub const FUTEX_WAKE_PRIVATE: c_int = 129;

#[derive(Default)]
#[repr(C)]
pub struct Timespec {
    pub seconds: u64,
    pub nanoseconds: u64,
}

#[repr(C)]
pub struct Flock {
    pub kind: i16,
    pub whence: i16,
    pub start: usize,
    pub length: usize,
    pub pid: c_int,
}

/// Room for a `pthread_mutex_t`. Zeroes are an unlocked one.
pub type Opaque = [u64; 6];
pub type SignalSet = [u64; 16];
pub type Callback = extern "C" fn(*mut c_void);
pub type Visitor = unsafe extern "C" fn(*const c_void, usize, *mut c_void) -> c_int;

unsafe extern "C" {
    pub fn dl_iterate_phdr(visit: Visitor, argument: *mut c_void) -> c_int;

    pub fn malloc(size: usize) -> *mut u8;
    pub fn calloc(count: usize, size: usize) -> *mut u8;
    pub fn realloc(block: *mut u8, size: usize) -> *mut u8;
    pub fn free(block: *mut u8);
    pub fn strdup(text: *const c_char) -> *mut c_char;
    pub fn secure_getenv(name: *const c_char) -> *const c_char;
    pub safe fn __errno_location() -> *mut c_int;
    pub safe fn getpid() -> c_uint;
    pub safe fn getauxval(kind: usize) -> usize;
    pub safe fn abort() -> !;
    pub fn __cxa_atexit(callback: Callback, argument: *mut c_void, library: *mut c_void) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;

    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn read(file: c_int, buffer: *mut u8, size: usize) -> isize;
    pub fn write(file: c_int, buffer: *const u8, size: usize) -> isize;
    pub fn pread(file: c_int, buffer: *mut u8, size: usize, offset: usize) -> isize;
    pub fn pwrite(file: c_int, buffer: *const u8, size: usize, offset: usize) -> isize;
    pub fn close(file: c_int) -> c_int;
    pub safe fn lseek(file: c_int, offset: isize, whence: c_int) -> isize;
    pub fn posix_fallocate(file: c_int, offset: usize, size: usize) -> c_int;
    pub fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    pub fn fmemopen(buffer: *mut u8, size: usize, mode: *const c_char) -> *mut c_void;
    pub fn fread(buffer: *mut u8, size: usize, count: usize, file: *mut c_void) -> usize;
    pub fn fclose(file: *mut c_void) -> c_int;

    pub fn mmap(
        at: *mut c_void,
        size: usize,
        access: c_int,
        flags: c_int,
        file: c_int,
        offset: usize,
    ) -> *mut c_void;
    pub fn madvise(at: *mut c_void, size: usize, advice: c_int) -> c_int;
    pub fn mprotect(at: usize, size: usize, access: c_int) -> c_int;

    pub safe fn clock_gettime(clock: c_int, time: &mut Timespec) -> c_int;
    pub safe fn nanosleep(time: &Timespec, left: Option<&mut Timespec>) -> c_int;

    pub safe fn sigprocmask(how: c_int, new: &SignalSet, old: &mut SignalSet) -> c_int;
    pub fn pthread_mutex_lock(mutex: *mut Opaque) -> c_int;
    pub fn pthread_mutex_unlock(mutex: *mut Opaque) -> c_int;
}
