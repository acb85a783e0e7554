//! The compute share, by device time. A sampler measures it, and launches wait at a gate while the
//! container is in debt. `rules` has the arithmetic.

mod gate;
mod lane;
pub mod meter;
mod rules;
mod sampler;

use alloc::sync::Arc;
use core::ffi::{c_uint, c_void};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use gate::Gate;
use lane::Lane;
use meter::{Lanes, Meter};
use rules::queue::Kernel;

use crate::ffi::types::{Code, Device, Handle, Launch, SUCCESS, Stream};
use crate::ffi::{driver, os};
use crate::process::{self, Process};
use crate::time::MILLISECOND;

/// How often a process that is not measured asks whether it should be.
const RECONSIDERED_AFTER: u64 = 50 * MILLISECOND;

#[inline]
pub fn kernel(function: Handle, grid: &[c_uint]) -> Kernel {
    grid.iter().fold(function, |it, size| it.rotate_left(13) ^ u64::from(*size))
}

#[inline]
pub fn launch(stream: Stream, kernel: Kernel, call: impl Fn() -> Code) -> Code {
    let Some(process) = process::current().filter(|it| is_measured(it, stream)) else {
        return call();
    };
    // A capture only takes note of the launch.
    if process.meter.has_captures.load(Relaxed) && driver::is_capturing(stream) {
        return call();
    }
    let metered = |lane: &Lane| {
        admit(&process.meter, lane, kernel);
        count(process, lane, kernel, call())
    };
    with_lane(process, stream, true, metered).unwrap_or_else(&call)
}

pub fn launch_on_several(
    parts: impl Iterator<Item = Launch> + Clone,
    call: impl FnOnce() -> Code,
) -> Code {
    let each = |work: &dyn Fn(&'static Process, &Lane, Kernel)| {
        for Launch { function, config, .. } in parts.clone() {
            if let Some(process) = process::current().filter(|it| is_measured(it, config.stream)) {
                with_lane(process, config.stream, true, |lane| {
                    work(process, lane, kernel(function, &config.shape))
                });
            }
        }
    };
    each(&|process, lane, kernel| admit(&process.meter, lane, kernel));
    let code = call();
    each(&|process, lane, kernel| _ = count(process, lane, kernel, code));
    code
}

#[inline]
fn admit(meter: &Meter, lane: &Lane, kernel: Kernel) {
    if lane.make_room(kernel) {
        meter.await_sample();
    }
    if lane.card.gate.is_shut.load(Relaxed) {
        lane.card.gate.wait(&meter.has_exited);
    }
    lane.is_launching.store(true, Relaxed);
}

#[inline]
fn count(process: &'static Process, lane: &Lane, kernel: Kernel, code: Code) -> Code {
    if code == SUCCESS {
        lane.count(
            kernel,
            lane.stream == Stream::LEGACY && process.meter.has_captures.load(Relaxed),
        );
        if process.meter.is_parked.load(SeqCst) {
            wake(process);
        }
    }
    lane.is_launching.store(false, Relaxed);
    code
}

/// For a wait or a copy, in which a stream does not compute.
#[inline]
pub fn pause(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    if let Some(process) = process::current().filter(|it| it.meter.is_on.load(Relaxed)) {
        with_lane(process, stream, false, Lane::pause);
    }
    call()
}

#[inline]
fn is_measured(process: &Process, stream: Stream) -> bool {
    #[cold]
    fn reconsider(process: &Process, stream: Stream, now: u64) -> bool {
        process.meter.off_until.store(now.saturating_add(RECONSIDERED_AFTER), Relaxed);
        driver::device_of(stream).and_then(|device| process.card(device));
        process.reread_limits();
        let is_needed = process.cards().any(|card| card.gate.needs_measuring(now));
        process.meter.is_on.fetch_or(is_needed, Relaxed) || is_needed
    }
    process.meter.is_on.load(Relaxed) || {
        let now = os::roughly_now();
        now >= process.meter.off_until.load(Relaxed) && reconsider(process, stream, now)
    }
}

#[inline]
fn with_lane<T>(
    process: &Process,
    stream: Stream,
    opens: bool,
    work: impl FnOnce(&Lane) -> T,
) -> Option<T> {
    let known = process.meter.known.as_ref().filter(|_| !process.meter.has_exited.load(Relaxed))?;
    let context = stream.is_default().then(driver::context).flatten();
    let is_it = |lane: &Lane| {
        lane.stream == stream && context.is_none_or(|it| it == lane.context) && !lane.is_retired()
    };
    known.with(|known| {
        // A profiler's callback can launch from inside a launch.
        let mut known = known.try_borrow_mut().ok()?;
        let lane = match known.iter().position(|lane| is_it(lane)) {
            Some(at) => known.get(at)?,
            None => {
                known.retain(|lane| !lane.is_retired());
                known.push_mut(find(process, stream, opens, is_it)?)
            }
        };
        Some(work(lane))
    })
}

#[cold]
fn find(
    process: &Process,
    stream: Stream,
    opens: bool,
    is_it: impl Fn(&Lane) -> bool,
) -> Option<Arc<Lane>> {
    let shared = |lanes: &Lanes| {
        lanes.all.iter().find(|lane| is_it(lane) && stream != Stream::PER_THREAD).cloned()
    };
    if !opens {
        return shared(&process.meter.lanes.lock());
    }
    let own_context = (!stream.is_default()).then(|| driver::stream_context(stream)).flatten();
    let context = own_context.or_else(driver::context)?;
    let card = process.card(driver::within(context, driver::device)?)?;
    // Those whose streams or threads have all ended.
    process.meter.discard(true, |lane| Arc::strong_count(lane) == 1 && lane.is_settled());
    Some(process.meter.edit(|lanes| {
        shared(lanes).unwrap_or_else(|| {
            lanes.all.push_mut(Arc::new(Lane::new(context, stream, card))).clone()
        })
    }))
}

#[cold]
fn wake(process: &'static Process) {
    extern "C" fn stop(_: *mut c_void) {
        if let Some(Process { meter, .. }) = process::current() {
            meter.await_sample();
            meter.edit(|_| meter.has_exited.store(true, SeqCst));
        }
    }
    if !process.meter.is_parked.swap(false, SeqCst) {
        return;
    }
    if process.meter.edit(|lanes| core::mem::replace(&mut lanes.has_sampler, true)) {
        return process.meter.alarm.ring();
    }
    os::at_exit(stop);
    if !os::spawn(move || sampler::run(process)) {
        os::warn(format_args!(
            "the compute share does not hold, as no thread could be started; raise the limit on processes"
        ));
    }
}

pub fn end_stream(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    if let Some(process) = process::current().filter(|_| !stream.is_default()) {
        process.meter.edit(|lanes| {
            lanes.all.iter().filter(|lane| lane.stream == stream).for_each(|lane| lane.retire());
            lanes.captures.retain(|it| *it != stream);
        });
    }
    call()
}

/// For a call that may end the primary context of `device`, or else any context. A lane that is
/// still in use is made again at its next launch.
pub fn end_contexts(device: Option<Device>, call: impl FnOnce() -> Code) -> Code {
    let Some(Process { meter, .. }) = process::current() else { return call() };
    meter.edit(|lanes| lanes.ending_contexts = lanes.ending_contexts.saturating_add(1));
    let code = call();
    if device.and_then(driver::is_primary_active) != Some(true) {
        meter.discard(false, |lane| device.is_none_or(|it| it == lane.card.device));
    }
    meter.edit(|lanes| lanes.ending_contexts = lanes.ending_contexts.saturating_sub(1));
    code
}

pub fn begin_capture(stream: Stream, call: impl FnOnce() -> Code) -> Code {
    let Some(process) = process::current() else { return call() };
    process.meter.edit(|lanes| lanes.captures.push(stream));
    let code = pause(stream, call);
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
