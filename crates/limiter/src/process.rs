//! This process's limits, its slot in the container's usage, and its cards. All are set up when the
//! program first calls a hook, so one that never does pays nothing.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aliquot_usage::activity::Identity;
use aliquot_usage::usage::{self, MAX_PROCESSES, Usage};
use aliquot_usage::{
    ANY_CARD, CARDS_DIRECTORY, CardLimit, LIMITS_DIRECTORY, LIMITS_FILE, LIMITS_VARIABLE, Limits,
    USAGE_FILE, uuid,
};

use crate::amd::state::Amd;
use crate::card::Card;
use crate::compute::Gate;
use crate::compute::meter::Meter;
use crate::ffi::os::{self, Errno, File};
use crate::ffi::sync::Lazy;
use crate::ffi::types::Device;
use crate::ffi::{driver, runtime};
use crate::live::Live;
use crate::memory::tracker::Memory;
use crate::time::MILLISECOND;

const MAX_ORDINALS: usize = 64;

/// How old the limits may be that a process goes by. The agent counts on it in a resize.
const REREAD_AFTER: u64 = 250 * MILLISECOND;

static PROCESS: Lazy<Process> = Lazy::new();

pub struct Process {
    /// As they were at the start, and each card's as it is now.
    pub limits: Limits,
    live: &'static [Live],
    path: Vec<u8>,
    next_read: AtomicU64,
    /// That of the limits file, with its slash.
    directory: Vec<u8>,
    pub usage: &'static Usage,
    /// `None` if the usage is this process's alone.
    usage_path: Option<Vec<u8>>,
    has_refused: AtomicBool,
    pub slot: usize,
    pub identity: Identity,
    cards: [Lazy<Option<Card>>; MAX_ORDINALS],
    pub memory: Memory,
    pub meter: Meter,
    pub amd: Amd,
}

/// `None` while its limits cannot be read.
#[inline]
pub fn current() -> Option<&'static Process> {
    PROCESS.get_or_make(|| Process::start().ok())
}

/// Says why not, as the program's own message would blame the driver.
pub fn may_use_gpus() -> bool {
    let explain = |cause| os::warn(format_args!("no GPU can be used, as {cause}"));
    PROCESS.get_or_make(|| Process::start().map_err(explain).ok()).is_some()
}

/// A child has none of its parent's memory, locks or threads, and starts afresh if it needs to.
extern "C" fn after_fork() {
    PROCESS.forget();
}

impl Process {
    #[cold]
    fn start() -> Result<Self, String> {
        static KNOWS_OF_FORKS: AtomicBool = AtomicBool::new(false);
        if !KNOWS_OF_FORKS.swap(true, Ordering::Relaxed) {
            os::in_child_of_fork(after_fork);
        }
        let (path, limits) = read_limits()?;
        let name = path.rsplit(|it| *it == b'/').next().unwrap_or_default();
        let directory = path.strip_suffix(name).unwrap_or_default();
        let usage_path = [directory, USAGE_FILE.as_bytes()].concat();
        // The mapping keeps the lock, so a program that closes its descriptors is not taken for dead.
        let claimed = File::shared(&usage_path).and_then(|file| {
            let usage = file.map_usage().filter(|it| it.version.adopt(usage::VERSION))?;
            Some((usage, (0..MAX_PROCESSES).find(|slot| file.try_lock(*slot))?, Some(usage_path)))
        });
        let on_its_own = || {
            os::warn(format_args!(
                "the file {USAGE_FILE:?} beside the limits cannot be shared, so this process is capped on its own; check that it is writable"
            ));
            Some((os::private_usage()?, 0, None))
        };
        let (usage, slot, usage_path) =
            claimed.or_else(on_its_own).ok_or("host memory is short")?;
        usage.clear(slot);
        // Process ids repeat between containers.
        let process = (os::now() ^ u64::from(os::pid()).rotate_right(22)).max(1);
        Ok(Self {
            live: Vec::from_iter(limits.cards.iter().map(Live::new)).leak(),
            limits,
            directory: directory.to_vec(),
            path,
            next_read: os::roughly_now().saturating_add(REREAD_AFTER).into(),
            usage,
            usage_path,
            has_refused: false.into(),
            slot,
            identity: Identity { process, tenant: usage.tenant(process) },
            cards: [const { Lazy::new() }; MAX_ORDINALS],
            memory: Memory::default(),
            meter: Meter::new(),
            amd: Amd::default(),
        })
    }

    /// Takes up a resize. Limits that cannot be read leave the last ones standing.
    #[inline]
    pub fn reread_limits(&self) {
        #[cold]
        fn reread(process: &Process) -> Option<()> {
            let fresh: Limits =
                String::from_utf8(os::read(&process.path).ok()?).ok()?.parse().ok()?;
            for (first, live) in process.limits.cards.iter().zip(process.live) {
                fresh.cards.iter().find(|it| it.id == first.id).inspect(|it| live.set(it));
            }
            Some(())
        }
        let now = os::roughly_now();
        if now >= self.next_read.load(Ordering::Relaxed) {
            self.next_read.store(now.saturating_add(REREAD_AFTER), Ordering::Relaxed);
            reread(self);
        }
    }

    /// It goes by UUID, as a program can hide cards and change their order.
    pub fn card(&self, device: Device) -> Option<&'static Card> {
        let open = || {
            let uuid = u128::from_be_bytes(driver::uuid(device)?);
            driver::look_up_all();
            Some(self.limit_of(uuid).map(|(_, live, row)| {
                let id = spelt(uuid);
                let activity =
                    [&self.directory, format!("{CARDS_DIRECTORY}/{id}").as_bytes()].concat();
                let gate = Gate::new(live, activity);
                Card { device, id, live, row, gate, nvml: Lazy::new() }
            }))
        };
        self.cards.get(usize::try_from(device).ok()?)?.get_or_make(open)?.as_ref()
    }

    /// Those that the program has used.
    pub fn cards(&self) -> impl Iterator<Item = &'static Card> {
        self.cards.iter().filter_map(|it| it.get()?.as_ref())
    }

    /// The share of the memory of the card with this id, and the container's use of it.
    pub fn share_of(&self, id: &str) -> Option<(u64, &'static usage::Card)> {
        self.reread_limits();
        let (_, live, row) = self.limit_of(uuid(id)?)?;
        Some((live.share()?, row))
    }

    /// Gives back what dead processes held.
    pub fn reap(&self, row: &usage::Card) {
        for slot in row.holders().filter(|slot| *slot != self.slot) {
            let locked =
                self.usage_path.as_deref().and_then(File::shared).filter(|it| it.try_lock(slot));
            locked.inspect(|_| self.usage.clear(slot));
        }
    }

    /// For a request that has found no room. That can come of dead processes, or of a race with a
    /// sibling, which then backs out too.
    pub fn try_again(&self, row: &usage::Card, attempt: impl Fn() -> bool) -> bool {
        const PAUSE: u64 = 200_000;
        (0..3).any(|round: u64| {
            os::sleep(round.saturating_mul((self.identity.process % PAUSE).saturating_add(PAUSE)));
            self.reap(row);
            attempt()
        })
    }

    /// A program's own message would blame the card, so the first refusal says what happened.
    pub fn explain_refusal(&self, card: &str, bytes: u64, row: &usage::Card, cap: u64) {
        if !self.has_refused.swap(true, Ordering::Relaxed) {
            let [more, used, cap] = [bytes, row.used(), cap].map(|bytes| bytes.div_ceil(1 << 20));
            os::warn(format_args!(
                "{more} MiB more of {card} is refused, as {used} MiB of the cap of {cap} MiB is in use"
            ));
        }
    }

    /// The limit for which `is_its` holds, or else the one for any card. `key` tells the card's row.
    pub fn limit(
        &self,
        key: u128,
        is_its: impl Fn(&CardLimit) -> bool,
    ) -> Option<(&CardLimit, &'static Live, &'static usage::Card)> {
        let mut cards = self.limits.cards.iter().zip(self.live);
        let (limit, live) = cards
            .clone()
            .find(|it| is_its(it.0))
            .or_else(|| cards.find(|it| it.0.id == ANY_CARD))?;
        Some((limit, live, self.usage.card(key).or_else(|| os::private_usage()?.card(key))?))
    }

    fn limit_of(&self, key: u128) -> Option<(&CardLimit, &'static Live, &'static usage::Card)> {
        self.limit(key, |it| uuid(&it.id) == Some(key))
    }
}

/// The container's file comes first, so that no variable can lift its limits.
fn read_limits() -> Result<(Vec<u8>, Limits), String> {
    let mut path = format!("{LIMITS_DIRECTORY}/{LIMITS_FILE}").into_bytes();
    let mut content = os::read(&path);
    if let Some(named) = runtime::named_limits().filter(|_| content == Err(Errno::NOT_FOUND)) {
        (path, content) = (named.to_vec(), os::read(named));
    }
    let limits = match content {
        Ok(content) => {
            String::from_utf8_lossy(&content).parse().map_err(|error| format!("{error}"))
        }
        Err(Errno(number)) => Err(format!(
            "errno {number}; in a pod they are put back within seconds, and under `aliquot run` keep {LIMITS_VARIABLE} set"
        )),
    };
    let explain =
        |cause| format!("the limits in {} cannot be read: {cause}", String::from_utf8_lossy(&path));
    let limits = limits.map_err(explain)?;
    Ok((path, limits))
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
