//! The thread that measures device time. It looks at random moments whether the process has work
//! on each card, which costs a launch nothing and covers graphs like any other work.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use aliquot_usage::activity::{Activity, Identity, WANTED_WORD};

use super::lane::Found;
use super::rules::account::{Account, Sample};
use crate::card::Card;
use crate::ffi::driver;
use crate::ffi::os::{self, KeptFile};
use crate::process::Process;
use crate::time::{MILLISECOND, SECOND};

/// A longer gap means that the process was stopped.
const LONGEST_GAP: u64 = 250 * MILLISECOND;
const PARK_AFTER: u64 = 250 * MILLISECOND;

struct Watched {
    card: &'static Card,
    account: Account,
    /// Without it a ceiling still holds, but nothing allows for neighbours.
    file: KeptFile,
    activity: Box<Activity>,
    found: Found,
}

pub fn run(process: &'static Process) {
    driver::beside_captures(|| {
        let (meter, mut cards) = (&process.meter, Vec::new());
        let (mut last, mut last_active, mut random) =
            (os::now(), os::now(), process.identity.process);
        loop {
            // From a quarter to three quarters of a millisecond, so as to keep step with no loop.
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            os::sleep(((random >> 32) % (MILLISECOND / 2)).saturating_add(MILLISECOND / 4));
            process.reread_limits();
            let now = os::now();
            if !look(process, &mut cards, now) {
                return;
            }
            let gap = now.saturating_sub(core::mem::replace(&mut last, now)).min(LONGEST_GAP);
            for card in &mut cards {
                if card.update(process.identity, now, gap) {
                    last_active = now;
                }
            }
            meter.samples.fetch_add(1, SeqCst);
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

/// Returns false once the process is exiting.
fn look(process: &Process, cards: &mut Vec<Watched>, now: u64) -> bool {
    let (lanes, has_exited) = (process.meter.lanes.lock(), process.meter.has_exited.load(SeqCst));
    for lane in lanes.all.iter().filter(|_| !has_exited && lanes.ending_contexts == 0) {
        let is_its = |it: &Watched| it.card.device == lane.card.device;
        if !cards.iter().any(is_its) {
            cards.push(Watched::new(lane.card, process.identity));
        }
        let Found { is_busy, has_progressed } = lane.look(now, !lanes.captures.is_empty());
        for Watched { found, .. } in cards.iter_mut().filter(|it| is_its(it)) {
            found.is_busy |= is_busy;
            found.has_progressed |= has_progressed;
        }
    }
    !has_exited
}

impl Watched {
    fn new(card: &'static Card, who: Identity) -> Self {
        let (account, file) =
            (Account::new(who, card.live.terms()), KeptFile::new(card.gate.activity.clone()));
        Self { card, account, file, activity: Box::default(), found: Found::default() }
    }

    /// Charges what was found, tells the neighbours and sets the gate. Returns whether to keep looking.
    fn update(&mut self, who: Identity, now: u64, gap: u64) -> bool {
        let (gate, file) = (&self.card.gate, self.file.get());
        self.activity.0.fill(0);
        file.inspect(|it| it.read_words(&mut self.activity.0));
        let (Found { is_busy, has_progressed }, is_held) =
            (core::mem::take(&mut self.found), gate.holds_any());
        let sample =
            Sample { now, wall_clock: os::wall_clock(), gap, is_busy, has_progressed, is_held };
        let others = self.activity.others(who, now);
        self.account.terms = self.card.live.terms();
        let (seat, is_shut) = self.account.update(sample, &others, &self.card.row.deadline);
        gate.is_shut.store(is_shut, Relaxed);
        if let Some(file) = file {
            self.activity
                .publish(&seat)
                .iter()
                .for_each(|(at, words)| file.write_words(*at, words));
            if gate.has_terms() && self.activity.wanted().abs_diff(now) > SECOND / 2 {
                file.write_words(WANTED_WORD, &[now]);
            }
        }
        is_busy || is_held || is_shut
    }
}
