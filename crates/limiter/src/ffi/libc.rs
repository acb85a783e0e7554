//! All that the limiter takes from the C library. `carrier/build.rs` must list each name too.

use core::ffi::{c_char, c_int, c_uint, c_void};

pub const RTLD_LAZY: c_int = 1;
pub const RTLD_NOLOAD: c_int = 4;
pub const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;

pub const O_RDWR: c_int = 2;
pub const O_CREAT: c_int = 0o100;
pub const O_CLOEXEC: c_int = 0o2_000_000;
pub const SEEK_END: c_int = 2;
pub const PROT_READ_WRITE: c_int = 3;
pub const MAP_SHARED: c_int = 1;
pub const F_SETLK: c_int = 6;
pub const F_WRLCK: i16 = 1;
pub const F_UNLCK: i16 = 2;
pub const ENOENT: c_int = 2;
pub const SIG_SETMASK: c_int = 2;
pub const CLOCK_REALTIME: c_int = 0;
pub const CLOCK_MONOTONIC: c_int = 1;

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

/// Room for a `pthread_mutex_t` or a `sem_t`. Zeroes are an unlocked mutex.
pub type Opaque = [u64; 6];
pub type SignalSet = [u64; 16];
pub type Callback = extern "C" fn(*mut c_void);

unsafe extern "C" {
    pub fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    pub safe fn dlerror() -> *const c_char;

    pub fn malloc(size: usize) -> *mut u8;
    pub fn calloc(count: usize, size: usize) -> *mut u8;
    pub fn realloc(block: *mut u8, size: usize) -> *mut u8;
    pub fn free(block: *mut u8);
    pub fn strdup(text: *const c_char) -> *mut c_char;
    pub fn secure_getenv(name: *const c_char) -> *const c_char;
    pub safe fn __errno_location() -> *mut c_int;
    pub safe fn getpid() -> c_uint;
    pub safe fn abort() -> !;
    pub fn __cxa_atexit(callback: Callback, argument: *mut c_void, library: *mut c_void) -> c_int;

    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn read(file: c_int, buffer: *mut u8, size: usize) -> isize;
    pub fn write(file: c_int, buffer: *const u8, size: usize) -> isize;
    pub fn close(file: c_int) -> c_int;
    pub fn lseek(file: c_int, offset: isize, whence: c_int) -> isize;
    pub fn posix_fallocate(file: c_int, offset: usize, size: usize) -> c_int;
    pub fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    pub fn mmap(
        at: *mut c_void,
        size: usize,
        access: c_int,
        flags: c_int,
        file: c_int,
        offset: usize,
    ) -> *mut c_void;

    pub safe fn clock_gettime(clock: c_int, time: &mut Timespec) -> c_int;
    pub safe fn nanosleep(time: &Timespec, left: Option<&mut Timespec>) -> c_int;

    pub fn pthread_create(
        thread: &mut usize,
        attributes: *const c_void,
        body: extern "C" fn(*mut c_void) -> *mut c_void,
        argument: *mut c_void,
    ) -> c_int;
    pub fn pthread_detach(thread: usize) -> c_int;
    pub safe fn pthread_sigmask(how: c_int, new: &SignalSet, old: &mut SignalSet) -> c_int;
    pub fn pthread_mutex_lock(mutex: *mut Opaque) -> c_int;
    pub fn pthread_mutex_unlock(mutex: *mut Opaque) -> c_int;
    pub fn pthread_key_create(key: &mut c_uint, destructor: Callback) -> c_int;
    pub fn pthread_getspecific(key: c_uint) -> *mut c_void;
    pub fn pthread_setspecific(key: c_uint, value: *mut c_void) -> c_int;
    pub fn sem_init(semaphore: *mut Opaque, is_shared: c_int, value: c_uint) -> c_int;
    pub fn sem_wait(semaphore: *mut Opaque) -> c_int;
    pub fn sem_post(semaphore: *mut Opaque) -> c_int;
}

pub type Dlvsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;
pub type AtFork = unsafe extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;

// musl lacks these two, and must still start a program under `aliquot run`. Stable Rust has no
// weak symbols of its own.
core::arch::global_asm!(
    ".weak dlvsym, __register_atfork",
    ".pushsection .data.rel.ro.aliquot, \"aw\"",
    ".balign 8",
    ".globl ALIQUOT_DLVSYM, ALIQUOT_AT_FORK",
    ".hidden ALIQUOT_DLVSYM, ALIQUOT_AT_FORK",
    "ALIQUOT_DLVSYM: .quad dlvsym",
    "ALIQUOT_AT_FORK: .quad __register_atfork",
    ".popsection",
);

unsafe extern "C" {
    pub safe static ALIQUOT_DLVSYM: Option<Dlvsym>;
    pub safe static ALIQUOT_AT_FORK: Option<AtFork>;
}
