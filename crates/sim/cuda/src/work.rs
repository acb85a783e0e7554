//! What the cards do. A process has one queue of kernels on each card, and a card divides its time
//! evenly between the processes that have a kernel there, at no cost for switching. A stream's other
//! steps take none of that time, and move on whenever the process calls the driver.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use crate::cards::Process;
use crate::driver::*;

/// A card, and a point in the process's queue there. It is known once its stream gets that far.
pub type Point = Arc<OnceLock<(usize, u64)>>;

pub enum Step {
    Kernel(u64),
    /// As NCCL's, it holds the card until another process has reached as many. Has its number from then.
    Collective(Option<u64>),
    /// Its length, and when it began.
    Copy(u64, Option<u64>),
    WaitForPoint(Point),
    WaitForValue(&'static AtomicU64, u64),
    Record(Point),
}

pub struct Stream {
    pub context: u64,
    pub device: usize,
    /// Where its last kernel ends in the queue.
    pub tail: u64,
    pub steps: VecDeque<Step>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_nanos().try_into().unwrap_or(0))
}

impl Driver {
    /// Does the card's work up to now.
    pub fn advance(&self, device: usize) {
        let card = self.card(device);
        let left = |it: &Process| {
            it.on[card].queued.load(SeqCst).saturating_sub(it.on[card].done.load(SeqCst))
        };
        let wanted =
            |it: &Process| if it.on[card].spinning.load(SeqCst) > 0 { u64::MAX } else { left(it) };
        self.cards.alone(|| {
            let now = now();
            let mut time = now.saturating_sub(self.cards.shared.clocks[card].swap(now, SeqCst));
            let mut busy = self.cards.others(|it| wanted(it) > 0);
            busy.push(self.own);
            busy.sort_by_cached_key(|it| wanted(it));
            for (at, process) in busy.iter().enumerate() {
                let slice = wanted(process).min(time / (busy.len() - at) as u64);
                process.on[card].done.fetch_add(slice.min(left(process)), SeqCst);
                time -= slice;
            }
        });
    }

    pub fn has_passed(&self, point: &Point) -> bool {
        point.get().is_some_and(|(device, queued)| {
            self.advance(*device);
            self.holding(*device).done.load(SeqCst) >= *queued
        })
    }

    /// Takes the steps that the stream can take now.
    pub fn move_on(&self, stream: &mut Stream) {
        let Stream { device, tail, steps, .. } = stream;
        let holding = self.holding(*device);
        while let Some(step) = steps.front_mut() {
            if !matches!(step, Step::Record(_)) {
                self.advance(*device);
            }
            let is_next = holding.done.load(SeqCst) >= *tail;
            let is_done = match step {
                Step::Kernel(length) => {
                    *tail = holding.queued.fetch_add(*length, SeqCst) + *length;
                    true
                }
                Step::Record(point) => point.set((*device, *tail)).is_ok(),
                _ if !is_next => false,
                Step::Collective(number) => {
                    let number = *number.get_or_insert_with(|| {
                        holding.spinning.fetch_add(1, SeqCst);
                        self.own.arrivals.fetch_add(1, SeqCst) + 1
                    });
                    let is_met =
                        !self.cards.others(|it| it.arrivals.load(SeqCst) >= number).is_empty();
                    holding.spinning.fetch_sub(is_met.into(), SeqCst);
                    is_met
                }
                Step::Copy(length, began) => *began.get_or_insert_with(now) + *length <= now(),
                Step::WaitForPoint(point) => self.has_passed(point),
                Step::WaitForValue(word, least) => word.load(SeqCst) >= *least,
            };
            if !is_done {
                return;
            }
            steps.pop_front();
        }
    }
}

calls! {
    // Not in the real driver: the nanoseconds of work that the current card has done for this process.
    [simDeviceTime] (out: Ptr<u64>) => with(|it| {
        it.advance(it.current()?);
        out.set(it.holding(it.current()?).done.load(SeqCst))
    });
}
