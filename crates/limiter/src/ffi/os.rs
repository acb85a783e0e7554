//! Clocks, files and threads.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::time::Duration;
use core::{fmt, ptr};

use aliquot_usage::activity::Activity;
use aliquot_usage::usage::Usage;

pub use super::libc::getpid as pid;
use super::libc::{self, Timespec};
pub use super::runtime::named_limits;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

fn time(clock: c_int) -> u64 {
    let mut time = Timespec::default();
    libc::clock_gettime(clock, &mut time);
    time.seconds.saturating_mul(SECOND).saturating_add(time.nanoseconds)
}

/// Nanoseconds, the same for every process of the machine.
pub fn now() -> u64 {
    time(libc::CLOCK_MONOTONIC)
}

/// Nanoseconds, nearly the same on every machine.
pub fn wall_clock() -> u64 {
    time(libc::CLOCK_REALTIME)
}

pub fn sleep(nanoseconds: u64) {
    let time = Duration::from_nanos(nanoseconds);
    libc::nanosleep(
        &Timespec { seconds: time.as_secs(), nanoseconds: time.subsec_nanos().into() },
        None,
    );
}

pub(super) fn write_error(text: &[u8]) {
    // SAFETY: the buffer is as long as it is said to be.
    unsafe { libc::write(2, text.as_ptr(), text.len()) };
}

pub fn warn(message: fmt::Arguments) {
    write_error(alloc::format!("aliquot: {message}\n").as_bytes());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

impl Errno {
    pub const NOT_FOUND: Self = Self(libc::ENOENT);

    fn last() -> Self {
        // SAFETY: it points at this thread's `errno`.
        Self(unsafe { *libc::__errno_location() })
    }
}

/// It is never closed by a drop: closing a file gives up all the process's locks on it.
pub struct File(c_int);

impl File {
    fn open(path: &[u8], flags: c_int) -> Result<Self, Errno> {
        let path = CString::new(path).map_err(|_| Errno::NOT_FOUND)?;
        // SAFETY: the path is a C string, and the mode is the one argument that may follow.
        let file = unsafe { libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o666) };
        if file < 0 { Err(Errno::last()) } else { Ok(Self(file)) }
    }

    /// Takes the lock on one byte, unless another process has it.
    pub fn try_lock(&self, byte: usize) -> bool {
        self.set_lock(byte, libc::F_WRLCK)
    }

    pub fn unlock(&self, byte: usize) {
        self.set_lock(byte, libc::F_UNLCK);
    }

    fn set_lock(&self, start: usize, kind: i16) -> bool {
        let lock = libc::Flock { kind, whence: 0, start, length: 1, pid: 0 };
        // SAFETY: this command takes a `struct flock`.
        unsafe { libc::fcntl(self.0, libc::F_SETLK, &raw const lock) == 0 }
    }

    pub fn close(self) {
        // SAFETY: the descriptor is ours, and `self` is gone.
        unsafe { libc::close(self.0) };
    }
}

pub fn read(path: &[u8]) -> Result<Vec<u8>, Errno> {
    let (file, mut content, mut buffer) = (File::open(path, 0)?, Vec::new(), [0; 1024]);
    let outcome = loop {
        // SAFETY: the buffer is as long as it is said to be.
        let count = unsafe { libc::read(file.0, buffer.as_mut_ptr(), buffer.len()) };
        match usize::try_from(count).ok().and_then(|count| buffer.get(..count)) {
            None => break Err(Errno::last()),
            Some([]) => break Ok(content),
            Some(part) => content.extend(part),
        }
    };
    file.close();
    outcome
}

/// # Safety
///
/// It consists of atomic integers only, so any bytes are a valid one, and anyone may write them.
pub unsafe trait Shared: Sync + Sized + 'static {
    fn map(path: &[u8]) -> Option<(&'static Self, File)> {
        let (file, size) =
            (File::open(path, libc::O_RDWR | libc::O_CREAT).ok()?, size_of::<Self>());
        // SAFETY: the descriptor is open. The blocks are allocated first, as a write to a hole on a
        // full disk would be a SIGBUS. The mapping is page-aligned, and never undone.
        let mapped = unsafe {
            let is_whole = usize::try_from(libc::lseek(file.0, 0, libc::SEEK_END))
                .is_ok_and(|it| it >= size)
                || libc::posix_fallocate(file.0, 0, size) == 0;
            let map = || {
                libc::mmap(
                    ptr::null_mut(),
                    size,
                    libc::PROT_READ_WRITE,
                    libc::MAP_SHARED,
                    file.0,
                    0,
                )
            };
            is_whole
                .then(map)
                .filter(|at| at.addr() != usize::MAX)
                .and_then(|at| at.cast::<Self>().as_ref())
        };
        match mapped {
            Some(shared) => Some((shared, file)),
            None => {
                file.close();
                None
            }
        }
    }

    /// An empty one, which no other process sees.
    fn private() -> Option<&'static Self> {
        // SAFETY: the block is zeroed, large enough, and never freed.
        unsafe { libc::calloc(1, size_of::<Self>()).cast::<Self>().as_ref() }
    }
}

// SAFETY: its fields are atomic integers.
unsafe impl Shared for Usage {}
// SAFETY: its fields are atomic integers.
unsafe impl Shared for Activity {}

/// Returns whether the thread started. It takes no signals, as those are the program's.
pub fn spawn<F: FnOnce() + Send + 'static>(body: F) -> bool {
    extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below, and only this thread has it.
        (unsafe { Box::from_raw(body.cast::<F>()) })();
        ptr::null_mut()
    }
    let (mut thread, mut signals) = (0, [0; 16]);
    libc::pthread_sigmask(libc::SIG_SETMASK, &[u64::MAX; 16], &mut signals);
    // SAFETY: `run` takes what it is given, and the thread is detached once.
    let has_started = unsafe {
        libc::pthread_create(
            &mut thread,
            ptr::null(),
            run::<F>,
            Box::into_raw(Box::new(body)).cast(),
        ) == 0
            && libc::pthread_detach(thread) == 0
    };
    libc::pthread_sigmask(libc::SIG_SETMASK, &signals, &mut [0; 16]);
    has_started
}

/// It runs before the exit handlers that were registered earlier, such as the driver's.
pub fn at_exit(callback: libc::Callback) {
    // SAFETY: the callback ignores its argument, and a preloaded library is never unloaded.
    unsafe { libc::__cxa_atexit(callback, ptr::null_mut(), ptr::null_mut()) };
}

pub fn in_child_of_fork(callback: extern "C" fn()) {
    // SAFETY: the other two handlers and the library's handle may be null.
    libc::ALIQUOT_AT_FORK.inspect(|register| _ = unsafe { register(0, 0, callback, 0) });
}
