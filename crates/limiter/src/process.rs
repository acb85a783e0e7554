//! This process's limits, its slot in the container's usage, and its cards. All are set up when the
//! program first calls a hook, so one that never does pays nothing.

use alloc::format;
use alloc::string::String;
use core::sync::atomic::{AtomicBool, Ordering};

use aliquot_usage::activity::{self, Activity, Identity};
use aliquot_usage::usage::{self, MAX_PROCESSES, Usage};
use aliquot_usage::{
    ANY_CARD, CARDS_DIRECTORY, CardLimit, LIMITS_DIRECTORY, LIMITS_FILE, Limits, USAGE_FILE,
};

use crate::compute::{Meter, Throttle};
use crate::ffi::driver;
use crate::ffi::os::{self, Errno, File, Shared};
use crate::ffi::sync::{Lazy, Mutex};
use crate::ffi::types::{Device, Handle};
use crate::memory::Memory;

const MAX_ORDINALS: usize = 64;

static PROCESS: Lazy<Option<Process>> = Lazy::new();

pub struct Process {
    limits: Limits,
    /// That of the limits file, with its slash.
    directory: &'static [u8],
    usage: &'static Usage,
    /// `None` if the usage is this process's alone.
    usage_file: Option<File>,
    /// POSIX locks do not keep one process's threads apart.
    reaping: Mutex<()>,
    pub slot: usize,
    pub identity: Identity,
    cards: [Lazy<Option<Card>>; MAX_ORDINALS],
    pub memory: Memory,
    pub meter: Meter,
}

/// A card that has a limit.
pub struct Card {
    pub device: Device,
    pub id: String,
    /// `None` if its memory is not capped.
    pub cap: Option<u64>,
    pub row: &'static usage::Card,
    pub throttle: Throttle,
    /// NVML's handle, from the first context on.
    pub nvml: Lazy<Option<Handle>>,
}

/// `None` if the process has no limits.
#[inline]
pub fn current() -> Option<&'static Process> {
    PROCESS.get_or_make(|| Some(Process::start()))?.as_ref()
}

/// A child has none of its parent's memory, locks or threads, and starts afresh if it needs to.
extern "C" fn after_fork() {
    PROCESS.forget();
}

impl Process {
    #[cold]
    fn start() -> Option<Self> {
        static KNOWS_OF_FORKS: AtomicBool = AtomicBool::new(false);
        if !KNOWS_OF_FORKS.swap(true, Ordering::Relaxed) {
            os::in_child_of_fork(after_fork);
        }
        let (path, limits) = read_limits()?;
        let directory = path
            .get(..path.iter().rposition(|it| *it == b'/').map_or(0, |at| at.saturating_add(1)))?;
        let shared = Usage::map(&[directory, USAGE_FILE.as_bytes()].concat());
        let claimed = shared.filter(|(usage, _)| usage.version.adopt(usage::VERSION)).and_then(
            |(usage, file)| {
                Some((usage, (0..MAX_PROCESSES).find(|slot| file.try_lock(*slot))?, Some(file)))
            },
        );
        let (usage, slot, usage_file) = claimed.or_else(|| {
            os::warn(format_args!(
                "the file {USAGE_FILE:?} beside the limits cannot be shared, so this process is capped on its own; check that it is writable"
            ));
            Some((Usage::private()?, 0, None))
        })?;
        usage.clear(slot);
        // Process ids repeat between containers.
        let process = (os::now() ^ u64::from(os::pid()).rotate_right(22)).max(1);
        Some(Self {
            limits,
            directory,
            usage,
            usage_file,
            reaping: Mutex::default(),
            slot,
            identity: Identity { process, tenant: usage.tenant(process) },
            cards: [const { Lazy::new() }; MAX_ORDINALS],
            memory: Memory::default(),
            meter: Meter::new(),
        })
    }

    /// It goes by UUID, as a program can hide cards and change their order.
    pub fn card(&self, device: Device) -> Option<&'static Card> {
        let open = || {
            let uuid = u128::from_be_bytes(driver::uuid(device)?);
            driver::look_up_all();
            Some(self.limit(uuid).map(|(limit, row)| {
                let id = spelt(uuid);
                let throttle = Throttle::new(limit, self.activity(&id));
                Card { device, id, cap: cap(limit), row, throttle, nvml: Lazy::new() }
            }))
        };
        self.cards.get(usize::try_from(device).ok()?)?.get_or_make(open)?.as_ref()
    }

    /// The memory cap of the card with this id, and the container's use of it.
    pub fn cap_of(&self, id: &str) -> Option<(u64, &'static usage::Card)> {
        let (limit, row) = self.limit(parsed(id)?)?;
        Some((cap(limit)?, row))
    }

    /// Gives back what dead processes held.
    pub fn reap(&self, row: &usage::Card) {
        let Some(file) = &self.usage_file else { return };
        let _alone = self.reaping.lock();
        for slot in row.holders().filter(|slot| *slot != self.slot && file.try_lock(*slot)) {
            self.usage.clear(slot);
            file.unlock(slot);
        }
    }

    fn limit(&self, uuid: u128) -> Option<(&CardLimit, &'static usage::Card)> {
        let mut cards = self.limits.cards.iter();
        let limit = cards
            .clone()
            .find(|it| parsed(&it.id) == Some(uuid))
            .or_else(|| cards.find(|it| it.id == ANY_CARD))?;
        Some((limit, self.usage.card(uuid).or_else(|| Usage::private()?.card(uuid))?))
    }

    /// Without the file the share still holds, but it cannot allow for neighbours.
    fn activity(&self, id: &str) -> Option<&'static Activity> {
        let (activity, file) = Activity::map(
            &[self.directory, format!("{CARDS_DIRECTORY}/{id}").as_bytes()].concat(),
        )?;
        file.close();
        activity.version.adopt(activity::VERSION).then_some(activity)
    }
}

/// The container's file comes first, so that no variable can lift its limits.
fn read_limits() -> Option<(&'static [u8], Limits)> {
    let mut path = &*format!("{LIMITS_DIRECTORY}/{LIMITS_FILE}").into_bytes().leak();
    let mut content = os::read(path);
    if content == Err(Errno::NOT_FOUND) {
        path = os::named_limits()?;
        content = os::read(path);
    }
    let limits = match content {
        Ok(content) => {
            String::from_utf8_lossy(&content).parse().map_err(|error| format!("{error}"))
        }
        Err(Errno(number)) => Err(format!("it cannot be read (errno {number})")),
    };
    let warn = |cause| {
        os::warn(format_args!("no cap holds, as {}: {cause}", String::from_utf8_lossy(path)))
    };
    Some((path, limits.map_err(warn).ok()?))
}

fn cap(limit: &CardLimit) -> Option<u64> {
    limit.memory_mib.checked_mul(1 << 20)
}

fn parsed(id: &str) -> Option<u128> {
    u128::from_str_radix(&id.strip_prefix("GPU-")?.replace('-', ""), 16).ok()
}

fn spelt(uuid: u128) -> String {
    let [a, b, c, d] = [96, 80, 64, 48].map(|shift| uuid.wrapping_shr(shift));
    format!(
        "GPU-{a:08x}-{:04x}-{:04x}-{:04x}-{:012x}",
        b & 0xffff,
        c & 0xffff,
        d & 0xffff,
        uuid & 0xffff_ffff_ffff
    )
}
