//! The thread that measures device time. It looks at random moments whether the process has work
//! on each card, which costs a launch nothing and covers graphs like any other work.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use aliquot_usage::activity::State;

use super::pace::{self, Gate, WHOLE};
use crate::ffi::os::MILLISECOND;
use crate::ffi::{driver, os};
use crate::process::{Card, Process};

/// A longer gap means that the process was stopped.
const LONGEST_GAP: u64 = 250 * MILLISECOND;
const PARK_AFTER: u64 = 250 * MILLISECOND;

pub fn run(process: &'static Process) {
    driver::beside_captures(|| {
        let (meter, mut gates) = (&process.meter, Vec::new());
        let (mut last, mut last_active, mut random) =
            (os::now(), os::now(), process.identity.process);
        loop {
            // From a quarter to three quarters of a millisecond, so as to keep step with no loop.
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            os::sleep(((random >> 32) % (MILLISECOND / 2)).saturating_add(MILLISECOND / 4));
            let Some(busy) = busy_cards(process, &mut gates) else { return };
            let now = os::now();
            let gap = now.saturating_sub(core::mem::replace(&mut last, now)).min(LONGEST_GAP);
            for (card, gate) in &mut gates {
                if settle(process, card, gate, busy.contains(&card.device).then_some(gap), now) {
                    last_active = now;
                }
            }
            if now.saturating_sub(last_active) > PARK_AFTER {
                meter.is_parked.store(true, SeqCst);
                // A launch counts itself and then reads the flag, so one of the two sees the other.
                let is_settled = meter.lanes.lock().all.iter().all(|lane| lane.is_settled());
                if is_settled || !meter.is_parked.swap(false, SeqCst) {
                    meter.alarm.wait();
                }
                (last, last_active) = (os::now(), os::now());
            }
        }
    });
}

/// `None` once the process is exiting. A card that is new gets a gate.
fn busy_cards(process: &Process, gates: &mut Vec<(&'static Card, Gate)>) -> Option<Vec<i32>> {
    let (lanes, mut busy) = (process.meter.lanes.lock(), Vec::new());
    // To ask about a stream that is being captured, or about the legacy one, would spoil the capture.
    for lane in lanes.all.iter().filter(|_| !lanes.has_exited && lanes.captures.is_empty()) {
        let device = lane.card.device;
        if gates.iter().all(|(card, _)| card.device != device) {
            gates.push((lane.card, Gate::default()));
        }
        if !busy.contains(&device) && lane.is_busy() {
            busy.push(device);
        }
    }
    (!lanes.has_exited).then_some(busy)
}

/// Charges the time that the process was busy, and sets the gate. Returns whether to keep looking.
fn settle(process: &Process, card: &Card, gate: &mut Gate, busy: Option<u64>, now: u64) -> bool {
    let throttle = &card.throttle;
    let state = match busy {
        Some(_) => State::Busy,
        None if throttle.waiters.load(Relaxed) > 0 => State::Held,
        None => State::Idle,
    };
    let crowd = throttle.activity.map(|activity| {
        if state != State::Idle && throttle.share.can_bind() {
            activity.want_reports(now);
        }
        activity.expire_want(now);
        activity.report(process.identity, state, now)
    });
    let crowd = crowd.unwrap_or_default();
    // The card takes turns between the processes that are busy.
    let used = busy.and_then(|time| time.checked_div(crowd.busy.saturating_add(1))).unwrap_or(0);
    let rate = throttle.share.rate(crowd.is_contested);
    let is_shut = gate.is_shut(
        now,
        os::wall_clock(),
        pace::charge(&card.row.deadline, now, used, rate),
        rate,
    );
    throttle.is_paced.store(rate < WHOLE, Relaxed);
    throttle.is_shut.store(is_shut, Relaxed);
    state != State::Idle || is_shut
}
