//! The compute share, by device time. A sampler measures it, and launches wait at a gate while the
//! container is in debt. Every wait has a limit, and nothing waits while a capture is open.

mod lane;
mod pace;
mod sampler;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ffi::c_void;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use aliquot_usage::CardLimit;
use aliquot_usage::activity::Activity;
use lane::Lane;
use pace::{PERIOD, Share, WHOLE};

use crate::ffi::os::{MILLISECOND, SECOND};
use crate::ffi::sync::{Mutex, PerThread, Semaphore};
use crate::ffi::types::{Code, Device, SUCCESS, Stream};
use crate::ffi::{driver, os};
use crate::process::{self, Process};

/// The gate opens within this, unless the sampler is stuck in the driver.
const LONGEST_HOLD: u64 = PERIOD + 2 * SECOND;

/// One card's gate, in this process.
pub struct Throttle {
    share: Share,
    activity: Option<&'static Activity>,
    can_bind: bool,
    is_paced: AtomicBool,
    is_shut: AtomicBool,
    waiters: AtomicUsize,
}

impl Throttle {
    pub fn new(limit: &CardLimit, activity: Option<&'static Activity>) -> Self {
        let share = Share {
            reserved: limit.compute_thousandths.into(),
            ceiling: limit.ceiling_thousandths.map_or(WHOLE, u64::from),
        };
        let (is_paced, (is_shut, waiters)) = ((share.ceiling < WHOLE).into(), Default::default());
        Self { share, activity, can_bind: share.can_bind(), is_paced, is_shut, waiters }
    }

    /// A process that is never throttled is measured only for the sake of a neighbour that is.
    #[inline]
    fn is_measured(&self) -> bool {
        self.can_bind || self.activity.is_some_and(Activity::are_reports_wanted)
    }

    #[cold]
    fn wait(&self, meter: &Meter) {
        let until = os::now().saturating_add(LONGEST_HOLD);
        self.waiters.fetch_add(1, Relaxed);
        while self.is_shut.load(Relaxed) && !meter.is_suspended.load(Relaxed) && os::now() < until {
            os::sleep(MILLISECOND / 2);
        }
        self.waiters.fetch_sub(1, Relaxed);
    }
}

pub struct Meter {
    /// The sampler holds it while it asks the driver.
    lanes: Mutex<Lanes>,
    /// Those that each thread has used, so that a launch takes no lock.
    known: Option<PerThread<RefCell<Vec<Arc<Lane>>>>>,
    /// While a capture is open, and once the process is exiting.
    is_suspended: AtomicBool,
    /// Also before the sampler has started.
    is_parked: AtomicBool,
    alarm: Semaphore,
}

#[derive(Default)]
struct Lanes {
    all: Vec<Arc<Lane>>,
    captures: Vec<Stream>,
    has_sampler: bool,
    has_exited: bool,
}

impl Meter {
    pub fn new() -> Self {
        let (lanes, is_suspended) = Default::default();
        Self {
            lanes,
            known: PerThread::new(),
            is_suspended,
            is_parked: true.into(),
            alarm: Semaphore::new(),
        }
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Lanes) -> T) -> T {
        let mut lanes = self.lanes.lock();
        let outcome = change(&mut lanes);
        self.is_suspended.store(lanes.has_exited || !lanes.captures.is_empty(), SeqCst);
        outcome
    }

    fn retire(&self, keeps_events: bool, is_doomed: impl Fn(&Arc<Lane>) -> bool) {
        let doomed: Vec<_> =
            self.edit(|lanes| lanes.all.extract_if(.., |lane| is_doomed(lane)).collect());
        doomed.iter().for_each(|lane| lane.retire(keeps_events));
    }
}

#[inline]
pub fn launch(stream: Stream, call: impl Fn() -> Code) -> Code {
    let process = process::current().filter(|it| !it.meter.is_suspended.load(Relaxed));
    let Some((process, known)) = process.and_then(|it| Some((it, it.meter.known.as_ref()?))) else {
        return call();
    };
    let context = stream.is_default().then(driver::context).flatten();
    let is_it = |lane: &Lane| {
        lane.stream == stream && context.is_none_or(|it| it == lane.context) && !lane.is_retired()
    };
    known.with(|known| {
        // A profiler's callback can launch from inside a launch.
        let Ok(mut known) = known.try_borrow_mut() else { return call() };
        let lane = match known.iter().position(|lane| is_it(lane)) {
            Some(at) => known.get(at),
            None => {
                known.retain(|lane| !lane.is_retired());
                open(process, stream, is_it).map(|lane| &*known.push_mut(lane))
            }
        };
        let Some(lane) = lane.filter(|lane| lane.card.throttle.is_measured()) else {
            return call();
        };
        let (meter, throttle) = (&process.meter, &lane.card.throttle);
        if throttle.is_paced.load(Relaxed) {
            lane.keep_short();
        }
        if throttle.is_shut.load(Relaxed) {
            throttle.wait(meter);
        }
        let code = call();
        if code == SUCCESS {
            lane.count();
            if meter.is_parked.load(SeqCst) {
                wake(process);
            }
        }
        code
    })
}

#[cold]
fn open(process: &Process, stream: Stream, is_it: impl Fn(&Lane) -> bool) -> Option<Arc<Lane>> {
    let (card, context) = (process.card(driver::device_of(stream)?)?, driver::context()?);
    // Those whose streams or threads have all ended.
    process.meter.retire(false, |lane| Arc::strong_count(lane) == 1 && lane.is_settled());
    Some(process.meter.edit(|lanes| {
        let shared = lanes.all.iter().find(|lane| is_it(lane) && stream != Stream::PER_THREAD);
        shared.cloned().unwrap_or_else(|| {
            lanes.all.push_mut(Arc::new(Lane::new(context, stream, card))).clone()
        })
    }))
}

#[cold]
fn wake(process: &'static Process) {
    extern "C" fn stop(_: *mut c_void) {
        process::current().inspect(|it| it.meter.edit(|lanes| lanes.has_exited = true));
    }
    if !process.meter.is_parked.swap(false, SeqCst) {
        return;
    }
    if process.meter.edit(|lanes| core::mem::replace(&mut lanes.has_sampler, true)) {
        return process.meter.alarm.post();
    }
    os::at_exit(stop);
    if !os::spawn(move || sampler::run(process)) {
        os::warn(format_args!(
            "the compute share does not hold, as no thread could be started; raise the limit on processes"
        ));
    }
}

/// Its work runs on, and is still charged.
pub fn end_stream(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    if let Some(process) = process::current().filter(|_| !stream.is_default()) {
        process.meter.edit(|lanes| {
            let at_work = lanes.all.iter().find(|lane| lane.stream == stream && !lane.is_settled());
            let remainder =
                at_work.filter(|_| lanes.captures.is_empty()).and_then(|it| it.remainder());
            lanes.all.extend(remainder.map(Arc::new));
        });
        process.meter.retire(false, |lane| lane.stream == stream);
        process.meter.edit(|lanes| lanes.captures.retain(|it| *it != stream));
    }
    call()
}

/// For a call that may end the primary context of `device`, or else any context. A lane that is
/// still in use is made again at its next launch.
pub fn end_contexts(device: Option<Device>, call: impl FnOnce() -> Code) -> Code {
    let Some(process) = process::current() else { return call() };
    // The sampler keeps away meanwhile, as it does from a capture.
    process.meter.edit(|lanes| lanes.captures.push(Stream::NONE));
    let code = call();
    if device.and_then(driver::is_primary_active) != Some(true) {
        // The events may have ended with the context.
        process.meter.retire(true, |lane| device.is_none_or(|it| it == lane.card.device));
    }
    forget_capture(process, Stream::NONE);
    code
}

pub fn begin_capture(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    let Some(process) = process::current() else { return call() };
    process.meter.edit(|lanes| lanes.captures.push(stream));
    let code = call();
    if code != SUCCESS {
        forget_capture(process, stream);
    }
    code
}

pub fn end_capture(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    let Some(process) = process::current() else { return call() };
    let was_open = driver::is_capturing(stream);
    let code = call();
    // A capture that failed is over too, but not one that the wrong thread tried to end.
    if code == SUCCESS || was_open && !driver::is_capturing(stream) {
        forget_capture(process, stream);
    }
    code
}

fn forget_capture(process: &Process, stream: Stream) {
    process.meter.edit(|lanes| {
        lanes.captures.iter().position(|it| *it == stream).map(|at| lanes.captures.swap_remove(at))
    });
}
