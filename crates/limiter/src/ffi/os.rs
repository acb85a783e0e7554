//! Clocks, files and threads.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::mem::ManuallyDrop;
use core::time::Duration;
use core::{fmt, ptr};

use aliquot_usage::usage::Usage;

pub use super::libc::getpid as pid;
use super::libc::{self, Timespec};
use super::system;
use crate::time::SECOND;

fn time(clock: c_int) -> u64 {
    let mut time = Timespec::default();
    libc::clock_gettime(clock, &mut time);
    time.seconds.saturating_mul(SECOND).saturating_add(time.nanoseconds)
}

/// Nanoseconds, the same for every process of the machine.
pub fn now() -> u64 {
    time(libc::CLOCK_MONOTONIC)
}

/// The same to a few milliseconds, and cheap enough for each launch.
#[inline]
pub fn roughly_now() -> u64 {
    time(libc::CLOCK_MONOTONIC_COARSE)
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
    pub const NOT_PERMITTED: Self = Self(1);
    pub const NOT_FOUND: Self = Self(2);
    pub const NO_MEMORY: Self = Self(12);
    pub const BAD_ADDRESS: Self = Self(14);

    pub(super) fn last() -> Self {
        // SAFETY: it points at this thread's `errno`.
        Self(unsafe { *libc::__errno_location() })
    }

    pub(super) fn set(self) {
        // SAFETY: it points at this thread's `errno`.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

/// A program may close descriptors that are not its own. So a `File` is open only for a moment.
pub struct File(c_int);

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::close(self.0) };
    }
}

impl File {
    fn open(path: &[u8], flags: c_int) -> Result<Self, Errno> {
        let path = CString::new(path).map_err(|_| Errno::NOT_FOUND)?;
        // SAFETY: the path is a C string, and the mode is the one argument that may follow.
        let file = unsafe { libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o666) };
        if file < 0 { Err(Errno::last()) } else { Ok(Self(file)) }
    }

    pub fn shared(path: &[u8]) -> Option<Self> {
        Self::open(path, libc::O_RDWR | libc::O_CREAT).ok()
    }

    /// Takes the lock on one byte, unless another has it. It lasts while this file is open or mapped.
    pub fn try_lock(&self, byte: usize) -> bool {
        let lock = libc::Flock { kind: libc::F_WRLCK, whence: 0, start: byte, length: 1, pid: 0 };
        // SAFETY: this command takes a `struct flock`.
        unsafe { libc::fcntl(self.0, libc::F_OFD_SETLK, &raw const lock) == 0 }
    }

    /// What the file lacks is left as it is.
    pub fn read_words(&self, words: &mut [u64]) {
        // SAFETY: the buffer is as long as it is said to be, and any bytes are valid in it.
        unsafe { libc::pread(self.0, words.as_mut_ptr().cast(), size_of_val(words), 0) };
    }

    pub fn write_words(&self, at: usize, words: &[u64]) {
        // SAFETY: the buffer is as long as it is said to be.
        unsafe {
            libc::pwrite(self.0, words.as_ptr().cast(), size_of_val(words), at.wrapping_mul(8))
        };
    }

    /// A child of `fork` does not get the mapping, and so keeps no lock of its parent's alive.
    pub fn map_usage(&self) -> Option<&'static Usage> {
        let size = size_of::<Usage>();
        let is_whole =
            usize::try_from(libc::lseek(self.0, 0, libc::SEEK_END)).is_ok_and(|it| it >= size);
        // SAFETY: the blocks are allocated first, as a write to a hole on a full disk would be a
        // SIGBUS. The mapping is page-aligned and never undone, and a `Usage` is only atomic integers.
        unsafe {
            (is_whole || libc::posix_fallocate(self.0, 0, size) == 0).then_some(())?;
            let at = libc::mmap(
                ptr::null_mut(),
                size,
                libc::PROT_READ_WRITE,
                libc::MAP_SHARED,
                self.0,
                0,
            );
            libc::madvise(
                Some(at).filter(|at| at.addr() != usize::MAX)?,
                size,
                libc::MADV_DONTFORK,
            );
            at.cast::<Usage>().as_ref()
        }
    }
}

/// A file that stays open. Its position is a mark, by which it is told from whatever the program
/// may have opened under the same number.
pub struct KeptFile {
    path: Vec<u8>,
    file: Option<ManuallyDrop<File>>,
}

impl KeptFile {
    pub fn new(path: Vec<u8>) -> Self {
        Self { path, file: None }
    }

    pub fn get(&mut self) -> Option<&File> {
        let mark = (1 << 40) | self.path.as_ptr().addr().cast_signed() & 0xffff_ffff;
        if self.file.as_ref().is_none_or(|it| libc::lseek(it.0, 0, libc::SEEK_CUR) != mark) {
            let file = File::shared(&self.path);
            self.file = file
                .filter(|it| libc::lseek(it.0, mark, libc::SEEK_SET) == mark)
                .map(ManuallyDrop::new);
        }
        self.file.as_deref()
    }
}

pub fn read(path: &[u8]) -> Result<Vec<u8>, Errno> {
    let (file, mut content, mut buffer) = (File::open(path, 0)?, Vec::new(), [0; 1024]);
    loop {
        // SAFETY: the buffer is as long as it is said to be.
        let count = unsafe { libc::read(file.0, buffer.as_mut_ptr(), buffer.len()) };
        match usize::try_from(count).ok().and_then(|count| buffer.get(..count)) {
            None => break Err(Errno::last()),
            Some([]) => break Ok(content),
            Some(part) => content.extend(part),
        }
    }
}

/// An empty one, which no other process sees.
pub fn private_usage() -> Option<&'static Usage> {
    // SAFETY: the block is zeroed, large enough and never freed, and a `Usage` is only atomic integers.
    unsafe { libc::calloc(1, size_of::<Usage>()).cast::<Usage>().as_ref() }
}

/// Returns whether the thread started. It takes no signals, as those are the program's.
pub fn spawn<F: FnOnce() + Send + 'static>(body: F) -> bool {
    extern "C" fn run<F: FnOnce()>(body: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below, and only this thread has it.
        (unsafe { Box::from_raw(body.cast::<F>()) })();
        ptr::null_mut()
    }
    let Some((create, detach)) = system::pthread_create().zip(system::pthread_detach()) else {
        return false;
    };
    let (mut thread, mut signals) = (0, [0; 16]);
    libc::sigprocmask(libc::SIG_SETMASK, &[u64::MAX; 16], &mut signals);
    // SAFETY: `run` takes what it is given, and the thread is detached once.
    let has_started = unsafe {
        create(&mut thread, ptr::null(), run::<F>, Box::into_raw(Box::new(body)).cast()) == 0
            && detach(thread) == 0
    };
    libc::sigprocmask(libc::SIG_SETMASK, &signals, &mut [0; 16]);
    has_started
}

/// It runs before the exit handlers that were registered earlier, such as the driver's.
pub fn at_exit(callback: libc::Callback) {
    // SAFETY: the callback ignores its argument, and a preloaded library is never unloaded.
    unsafe { libc::__cxa_atexit(callback, ptr::null_mut(), ptr::null_mut()) };
}

pub fn in_child_of_fork(callback: extern "C" fn()) {
    // SAFETY: the other two handlers and the library's handle may be null.
    system::register_atfork().inspect(|register| _ = unsafe { register(0, 0, callback, 0) });
}
