//! What each process has on the simulated cards, in a file that all of them map.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::facts;

pub const MAX_CARDS: usize = 8;
const MAX_PROCESSES: usize = 400;

const GET_LOCK: c_int = 36;
const SET_LOCK: c_int = 37;
const WAIT_FOR_LOCK: c_int = 38;
const LOCKED: i16 = 1;
const UNLOCKED: i16 = 2;

#[repr(C)]
pub struct Holding {
    pub bytes: AtomicU64,
    /// Nanoseconds of work, from the process's start.
    pub queued: AtomicU64,
    pub done: AtomicU64,
    /// How many of its collectives wait on the card. They take turns like any kernel, and do no work.
    pub spinning: AtomicU64,
}

#[repr(C)]
pub struct Process {
    pub pid: AtomicU64,
    /// How many collectives it has reached.
    pub arrivals: AtomicU64,
    pub on: [Holding; MAX_CARDS],
}

#[repr(C)]
pub struct Shared {
    /// Up to when each card's work has been done.
    pub clocks: [AtomicU64; MAX_CARDS],
    slots: AtomicU64,
    joined: AtomicU64,
    processes: [Process; MAX_PROCESSES],
}

pub struct Cards {
    file: File,
    pub shared: &'static Shared,
}

#[repr(C)]
struct Lock(i16, i16, usize, usize, c_int);

unsafe extern "C" {
    fn mmap(
        at: usize,
        size: usize,
        access: c_int,
        flags: c_int,
        file: c_int,
        offset: usize,
    ) -> *mut c_void;
    fn fcntl(file: c_int, command: c_int, ...) -> c_int;
}

/// `None` where the machine's file is read-only or absent.
pub fn get() -> Option<&'static Cards> {
    static CARDS: OnceLock<Option<Cards>> = OnceLock::new();
    let open = || {
        let file = File::options().read(true).write(true).open(facts::file("cuda.state")?).ok()?;
        file.set_len(size_of::<Shared>() as u64).ok()?;
        // SAFETY: the file is that long, and any bytes are valid atomic integers.
        let shared = unsafe {
            let at = mmap(0, size_of::<Shared>(), 3, 1, file.as_raw_fd(), 0);
            Some(at).filter(|at| at.addr() != usize::MAX)?.cast::<Shared>().as_ref()
        };
        Some(Cards { file, shared: shared? })
    };
    CARDS.get_or_init(open).as_ref()
}

impl Cards {
    /// Returns the kind of lock as the call left it, if it succeeded.
    fn lock(&self, command: c_int, kind: i16, byte: usize) -> Option<i16> {
        let mut lock = Lock(kind, 0, byte, 1, 0);
        // SAFETY: these commands take a `struct flock`.
        (unsafe { fcntl(self.file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock.0)
    }

    /// A process lives for as long as it has the lock on its byte.
    pub fn join(&self) -> Option<&'static Process> {
        let slot = (0..MAX_PROCESSES).find(|slot| self.lock(SET_LOCK, LOCKED, *slot).is_some())?;
        let process = &self.shared.processes[slot];
        let words =
            process.on.iter().flat_map(|it| [&it.bytes, &it.queued, &it.done, &it.spinning]);
        words.chain([&process.arrivals]).for_each(|word| word.store(0, SeqCst));
        // NVML gives ids of the host, which are unique and which a container does not know.
        process.pid.store(5_000_000 + self.shared.joined.fetch_add(1, SeqCst), SeqCst);
        self.shared.slots.fetch_max(slot as u64 + 1, SeqCst);
        Some(process)
    }

    /// The living processes that are `wanted`, but for the one that joined through this library.
    pub fn others(&self, wanted: impl Fn(&Process) -> bool) -> Vec<&'static Process> {
        let all = (0..self.shared.slots.load(SeqCst)).zip(self.shared.processes.iter().enumerate());
        let lives = |slot| self.lock(GET_LOCK, LOCKED, slot) == Some(LOCKED);
        all.filter(|(_, (slot, it))| wanted(it) && lives(*slot)).map(|(_, (_, it))| it).collect()
    }

    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        self.lock(WAIT_FOR_LOCK, LOCKED, MAX_PROCESSES);
        let outcome = work();
        self.lock(SET_LOCK, UNLOCKED, MAX_PROCESSES);
        outcome
    }
}
