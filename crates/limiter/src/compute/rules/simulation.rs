//! The share in simulated time: programs on time-sliced cards, each sampled at random moments.

use core::sync::atomic::AtomicU64;
use std::collections::VecDeque;

use Call::*;
use aliquot_usage::activity::{Activity, Identity, Terms};

use super::account::{Account, Sample};
use super::queue::{Mark, Queue};
use crate::time::{MILLISECOND, SECOND};

const STEP: u64 = MILLISECOND / 20;
const MS: u64 = MILLISECOND;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Kernel(u64),
    /// It keeps the card busy until every rank has reached it.
    Collective,
    Synchronise,
    Sleep(u64),
}

struct Process {
    who: Identity,
    card: usize,
    /// What its machine's clock is ahead by.
    skew: u64,
    program: Vec<Call>,
    next: usize,
    asleep_until: u64,
    stream: VecDeque<Call>,
    collectives: u64,
    queue: Queue<()>,
    account: Account,
    deadline: AtomicU64,
    sample: Sample,
    next_sample: u64,
    is_shut: bool,
    /// Time on the card, without the collectives'.
    useful: u64,
    round_began: u64,
    longest_round: u64,
}

/// `share` is what it reserves and its ceiling, in percent.
fn process(tenant: u64, share: (u64, u64), program: &[Call]) -> Process {
    ranked(tenant, share, 1, program)
}

fn ranked(
    tenant: u64,
    (reserved, ceiling): (u64, u64),
    priority: u16,
    program: &[Call],
) -> Process {
    let who = Identity { process: tenant, tenant };
    let terms = Terms { reserved: reserved * 10, ceiling: ceiling * 10, priority };
    Process {
        who,
        card: 0,
        skew: 0,
        program: program.to_vec(),
        next: 0,
        asleep_until: 0,
        stream: VecDeque::new(),
        collectives: 0,
        queue: Queue::default(),
        account: Account::new(who, terms),
        deadline: 0.into(),
        sample: Sample::default(),
        next_sample: 0,
        is_shut: false,
        useful: 0,
        round_began: 0,
        longest_round: 0,
    }
}

impl Process {
    /// Makes calls until one must wait.
    fn run(&mut self, now: u64) {
        self.sample.is_held = false;
        while now >= self.asleep_until {
            let call = self.program[self.next];
            let kernel = if let Kernel(length) = call { length } else { 0 };
            match call {
                Synchronise if !self.stream.is_empty() => return,
                Synchronise => self.asleep_until = now + STEP,
                Sleep(time) => self.asleep_until = now + time,
                _ if !self.queue.admits(kernel, now) => return,
                _ if self.queue.is_long(kernel) && self.sample.has_progressed => return,
                _ if self.is_shut => return self.sample.is_held = true,
                _ => {
                    self.stream.push_back(call);
                    self.queue.push(Mark { event: (), launches: 1, kernel, set_at: now });
                }
            }
            self.next = (self.next + 1) % self.program.len();
            if self.next == 0 {
                let began = core::mem::replace(&mut self.round_began, now);
                self.longest_round =
                    self.longest_round.max(if began > 0 { now - began } else { 0 });
            }
        }
    }

    fn reached(&self) -> u64 {
        self.collectives + u64::from(self.stream.front() == Some(&Collective))
    }

    fn compute(&mut self, slice: u64, all_reached: u64, now: u64) {
        let has_ended = match self.stream.front_mut() {
            Some(Kernel(left)) => {
                self.useful += slice.min(*left);
                *left = left.saturating_sub(slice);
                *left == 0
            }
            Some(_) if all_reached > self.collectives => {
                self.collectives += 1;
                true
            }
            _ => false,
        };
        if has_ended {
            self.stream.pop_front();
            self.queue.pass(now);
            self.sample.has_progressed = true;
        }
    }

    fn look(&mut self, now: u64, card: &mut Activity) {
        let sample = Sample {
            now,
            wall_clock: now + self.skew,
            gap: (now - self.sample.now).min(MS),
            is_busy: !self.stream.is_empty(),
            ..self.sample
        };
        let (seat, is_shut) =
            self.account.update(sample, &card.others(self.who, now), &self.deadline);
        for (at, words) in card.publish(&seat) {
            card.0[at..][..words.len()].copy_from_slice(&words);
        }
        (self.sample, self.is_shut) = (Sample { has_progressed: false, ..sample }, is_shut);
    }
}

/// Each one's percent of its card.
fn run(all: &mut [Process], seconds: u64, seed: u64) -> Vec<f64> {
    let mut cards = <[Activity; 4]>::default();
    let (start, mut random) = ((1000 + 977 * seed) * SECOND, seed);
    for now in (0..seconds * SECOND / STEP).map(|step| start + step * STEP) {
        all.iter_mut().for_each(|it| it.run(now));
        let ranks = all.iter().filter(|it| it.program.contains(&Collective));
        let (reached, mut crowds) = (ranks.map(Process::reached).min().unwrap_or(0), [0; 4]);
        all.iter().for_each(|it| crowds[it.card] += u64::from(!it.stream.is_empty()));
        for it in all.iter_mut() {
            if now >= it.next_sample {
                it.look(now, &mut cards[it.card]);
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                it.next_sample = now + MS / 4 + (random >> 32) % (MS / 2);
            }
            it.compute(STEP.div_ceil(crowds[it.card].max(1)), reached, now);
        }
    }
    all.iter().map(|it| 100.0 * it.useful as f64 / (seconds * SECOND) as f64).collect()
}

#[track_caller]
fn assert_near(mut all: Vec<Process>, seconds: u64, expected: &[u64]) {
    let got = run(&mut all, seconds, expected.iter().sum());
    let is_near = got.iter().zip(expected).all(|(got, it)| (got - *it as f64).abs() <= 3.0);
    assert!(is_near, "{got:.1?} for {expected:?}");
}

const STEADY: &[Call] = &[Kernel(5 * MS), Synchronise];
const TRICKLE: &[Call] = &[Kernel(6 * MS / 10), Synchronise, Sleep(100 * MS)];

#[test]
fn a_ceiling_holds_for_kernels_of_any_length_with_or_without_waiting_for_them() {
    for share in [10, 25, 50, 75] {
        for length in [MS, 17 * MS, 45 * MS, 300 * MS, SECOND] {
            let seconds = (30 * length * 100 / share / SECOND).clamp(10, 60);
            for program in [&[Kernel(length), Synchronise][..], &[Kernel(length)]] {
                assert_near(vec![process(1, (share, share), program)], seconds, &[share]);
            }
        }
    }
}

#[test]
fn long_kernels_among_short_ones_are_not_taken_for_waits() {
    for share in [10, 25, 75] {
        for length in [8 * MS, 30 * MS, 200 * MS] {
            let program = [vec![Kernel(MS); 20], vec![Kernel(length), Synchronise]].concat();
            assert_near(vec![process(1, (share, share), &program)], 30, &[share]);
        }
    }
}

#[test]
fn time_spent_waiting_for_a_neighbour_is_not_charged() {
    for other in [STEADY, &[Kernel(17 * MS)]] {
        assert_near(vec![process(1, (25, 25), STEADY), process(2, (75, 75), other)], 10, &[25, 75]);
    }
}

#[test]
fn a_reservation_is_met_and_the_rest_is_lent_by_weight() {
    let cases: [&[(u64, u64, u64)]; 6] = [
        &[(30, 100, 100)],
        &[(75, 100, 75), (0, 100, 25)],
        &[(75, 75, 75), (0, 100, 25)],
        &[(20, 100, 25), (60, 100, 75)],
        &[(25, 40, 40), (10, 100, 60)],
        &[(50, 100, 50), (10, 10, 10), (0, 100, 20), (0, 100, 20)],
    ];
    for case in cases {
        for program in [STEADY, &[Kernel(17 * MS)]] {
            let all = (1..).zip(case).map(|(tenant, it)| process(tenant, (it.0, it.1), program));
            assert_near(all.collect(), 10, &Vec::from_iter(case.iter().map(|it| it.2)));
        }
    }
}

#[test]
fn a_reservation_is_met_for_a_program_that_pauses_between_its_kernels() {
    for pause in [MS / 5, MS / 2] {
        let pausing = process(1, (75, 100), &[Kernel(5 * MS), Synchronise, Sleep(pause)]);
        let got = run(&mut [pausing, process(2, (0, 100), STEADY)], 10, pause);
        assert!(got[0] >= 72.0 && got[1] >= 15.0, "{got:.1?}");
    }
}

#[test]
fn spare_time_goes_to_the_higher_priority_and_reservations_stand() {
    let all = |high| vec![ranked(1, high, 0, STEADY), ranked(2, (30, 100), 1, STEADY)];
    assert_near(all((10, 100)), 10, &[70, 30]);
    assert_near(all((0, 100)), 10, &[70, 30]);
    assert_near(all((10, 40)), 10, &[40, 60]);
    assert_near(vec![ranked(1, (0, 100), 0, STEADY), process(2, (0, 100), STEADY)], 10, &[99, 1]);
}

#[test]
fn the_card_is_busy_while_anyone_may_use_it() {
    let bursts = [vec![Kernel(5 * MS); 20], vec![Synchronise, Sleep(150 * MS)]].concat();
    let patter = [Kernel(MS / 5), Synchronise, Sleep(MS)];
    for neighbour in [TRICKLE, &bursts, &patter, STEADY] {
        for (share, priority) in [((30, 100), 1), ((70, 100), 0), ((10, 10), 1), ((0, 100), 1)] {
            let mut all = [process(1, (30, 100), STEADY), ranked(2, share, priority, neighbour)];
            let got = run(&mut all, 10, share.0);
            assert!(got[0] + got[1] >= 95.0 && got[0] >= 27.0, "{share:?}: {got:.1?}");
        }
    }
}

/// A rank with this much work in a step, on a machine of its own.
fn rank(number: usize, share: (u64, u64), work: &[Call]) -> Process {
    let program = [work, &[Collective, Synchronise]].concat();
    Process { card: number, skew: number as u64 * MS / 2, ..process(1, share, &program) }
}

#[track_caller]
fn assert_ranks_get(mut all: Vec<Process>, share: u64, seed: u64) {
    let got = run(&mut all, 20, seed);
    let native: u64 =
        all[0].program.iter().map(|it| if let Kernel(it) = it { *it } else { 0 }).sum();
    let late = all[0].longest_round.saturating_sub(native * 100 / share) / MS;
    let is_fair = (got[0] - share as f64).abs() <= 5.0 && late <= 250;
    assert!(is_fair, "{got:.1?} for {share}, steps of {native} ns, {late} ms late, seed {seed}");
}

#[test]
fn ranks_that_wait_for_each_other_get_their_share_and_no_step_is_late() {
    for (seed, share) in (0..).zip([10, 25, 40, 75]) {
        let jobs: [&[&[Call]]; 4] = [
            &[&[Kernel(5 * MS)], &[Kernel(4 * MS)]],
            &[&[Kernel(5 * MS)][..]; 4],
            &[&[Kernel(MS), Collective, Kernel(MS), Collective, Kernel(MS)][..]; 2],
            &[&[Kernel(2 * MS); 10][..]; 2],
        ];
        for job in jobs {
            let all = job.iter().enumerate().map(|(at, work)| rank(at, (share, share), work));
            assert_ranks_get(all.collect(), share, seed);
        }
    }
}

#[test]
fn ranks_go_at_the_pace_of_the_smallest_share() {
    let work = [Kernel(5 * MS)];
    assert_ranks_get(vec![rank(0, (20, 20), &work), rank(1, (30, 30), &work)], 20, 1);
}

#[test]
fn ranks_burst_beside_idle_neighbours_and_keep_their_share_beside_busy_ones() {
    for (neighbour, share) in [(TRICKLE, 96), (STEADY, 30)] {
        let ranks = (0..2).map(|at| rank(at, (30, 100), &[Kernel(5 * MS)]));
        let others = (0..2).map(|card| Process { card, ..process(2, (70, 100), neighbour) });
        assert_ranks_get(ranks.chain(others).collect(), share, 2);
    }
}
