//! Which processes are computing on one card, across containers, and on what terms.
//!
//! Any of the card's containers can write the file, so it is read into a copy and never mapped, and
//! no value in it is trusted. Everything expires, so a process that dies leaves nothing to clean
//! up. Times are nanoseconds of the monotonic clock.

use alloc::vec::Vec;

pub const VERSION: u64 = 1;

/// A card, in thousandths.
pub const WHOLE: u64 = 1000;

const SEATS: usize = 128;
const MILLISECOND: u64 = 1_000_000;
const KEPT_FOR: u64 = 2000 * MILLISECOND;
/// How late a process may be with its news, and still be believed.
const BELIEVED_FOR: u64 = 50 * MILLISECOND;

/// Positions, in words of 64 bits. The demands follow all the seats, where a limiter that knows
/// only seats does not look.
pub const VERSION_WORD: usize = 0;
pub const WANTED_WORD: usize = 1;
const FIRST_SEAT: usize = 2;
const FIRST_DEMAND: usize = FIRST_SEAT + 3 * SEATS;
pub const WORDS: usize = FIRST_DEMAND + 4 * SEATS;

/// A copy of the file. Where that is too short, the rest is zeroes.
pub struct Activity(pub [u64; WORDS]);

/// A process, and its container. Neither is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub process: u64,
    pub tenant: u64,
}

/// A container's part of the card's time, in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// 0 if none is reserved.
    pub reserved: u64,
    pub ceiling: u64,
    /// 0 is the highest.
    pub priority: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub who: Identity,
    /// When it last had work, on the card or held back.
    pub beat: u64,
    pub is_busy: bool,
    /// `None` from a limiter that neither lends nor borrows.
    pub demand: Option<Demand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub terms: Terms,
    /// It has work to launch, and is held back.
    pub is_held: bool,
    /// For how many thousandths of the time it has lately had work.
    pub appetite: u64,
    pub last_busy: u64,
    /// When its container has paid for what it has used.
    pub deadline: u64,
}

impl Default for Activity {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl Activity {
    /// When a process that needs to hear from its neighbours was last there, or 0.
    pub fn wanted(&self) -> u64 {
        self.0[WANTED_WORD]
    }

    fn seats(&self) -> impl Iterator<Item = (&[u64; 3], &[u64; 4])> + Clone {
        let (seats, demands) = self.0[FIRST_SEAT..].split_at(3 * SEATS);
        seats.as_chunks().0.iter().zip(demands.as_chunks().0)
    }

    /// The processes that had work of late, but for `own`.
    pub fn others(&self, own: Identity, now: u64) -> Vec<Seat> {
        let is_other = |[process, _, beat]: &[u64; 3]| {
            *beat != 0 && beat.abs_diff(now) < KEPT_FOR && *process != own.process
        };
        let others = self.seats().filter(|(seat, _)| is_other(seat));
        others.map(|(seat, demand)| Seat::read(*seat, *demand, now)).collect()
    }

    /// The words that publish `seat`, each run with its position. Two processes can pick one place
    /// at once. The one that is overwritten picks again at its next look.
    pub fn publish(&self, seat: &Seat) -> Vec<(usize, Vec<u64>)> {
        let Seat { who, beat, .. } = *seat;
        let start = usize::try_from(who.process % SEATS as u64).unwrap_or(0);
        let mut places = self.seats().enumerate().cycle().skip(start).take(SEATS);
        let own = places.clone().find(|(_, ([process, ..], _))| *process == who.process);
        let free = || places.find(|(_, ([.., it], _))| *it == 0 || it.abs_diff(beat) > KEPT_FOR);
        let Some((at, (old_seat, old_demand))) = own.or_else(free).filter(|_| beat != 0) else {
            return Vec::new();
        };
        let (seat, demand) = seat.words();
        let runs: [(_, &[u64], &[u64]); 3] = [
            (FIRST_DEMAND + 4 * at, old_demand, &demand),
            (FIRST_SEAT + 3 * at, old_seat, &seat),
            (VERSION_WORD, &self.0[..1], &[VERSION]),
        ];
        let changed = runs.into_iter().filter(|(_, old, new)| old != new);
        changed.map(|(at, _, new)| (at, new.to_vec())).collect()
    }
}

impl Seat {
    fn read([process, tenant, beat]: [u64; 3], demand: [u64; 4], now: u64) -> Self {
        let [owner, packed, last_busy, deadline] = demand;
        let is_news = beat.abs_diff(now) < BELIEVED_FOR;
        let field = |at: u32| u16::try_from((packed >> (16 * at)) & 0xffff).unwrap_or(0);
        let [reserved, ceiling] = [0, 1].map(|at| u64::from(field(at)).min(WHOLE));
        let demand = (owner == process).then(|| Demand {
            terms: Terms { reserved, ceiling, priority: field(2) },
            is_held: is_news && field(3) & 1 != 0,
            appetite: u64::from(field(3) >> 1).min(WHOLE),
            last_busy,
            deadline,
        });
        let (who, is_busy) = (Identity { process, tenant }, is_news && beat & 1 == 1);
        Self { who, beat: beat & !1, is_busy, demand }
    }

    fn words(&self) -> ([u64; 3], [u64; 4]) {
        let Identity { process, tenant } = self.who;
        let demand = self.demand.map(|Demand { terms, is_held, appetite, last_busy, deadline }| {
            let flags = u64::from(is_held) | appetite << 1;
            let packed = terms.reserved
                | terms.ceiling << 16
                | u64::from(terms.priority) << 32
                | flags << 48;
            [process, packed, last_busy, deadline]
        });
        ([process, tenant, self.beat & !1 | u64::from(self.is_busy)], demand.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use alloc::format;

    use super::*;

    const START: u64 = 10 * KEPT_FOR;

    fn busy(process: u64, beat: u64) -> Seat {
        let terms = Terms { reserved: 300, ceiling: 600, priority: 7 };
        let demand = Demand { terms, is_held: false, appetite: 1, last_busy: 5, deadline: 6 };
        Seat { who: Identity { process, tenant: 77 }, beat, is_busy: true, demand: Some(demand) }
    }

    fn post(card: &mut Activity, seat: &Seat) {
        for (at, words) in card.publish(seat) {
            card.0[at..][..words.len()].copy_from_slice(&words);
        }
    }

    #[test]
    fn the_layout_of_version_1_stands() {
        let (mut card, seat) = (Activity::default(), busy(SEATS as u64, START));
        post(&mut card, &seat);
        let at = |word: u64| 8 * card.0.iter().position(|it| *it == word).unwrap();
        let seats = at(seat.who.process);
        let [tenant, beat] = [77, START + 1].map(|word| at(word) - seats);
        let layout = format!(
            "activity {} size={} wanted={} seats={seats}\nseat size={} tenant={tenant} beat={beat}\n",
            card.0[0],
            8 * FIRST_DEMAND,
            8 * WANTED_WORD,
            (8 * FIRST_DEMAND - seats) / SEATS,
        );
        assert_eq!(layout, include_str!("../tests/samples/activity-v1"));
        assert_eq!(card.0[FIRST_DEMAND..][..4], [128, 0x0002_0007_0258_012c, 5, 6]);
    }

    #[test]
    fn a_process_that_died_busy_stops_counting_and_gives_up_its_seat() {
        let (mut card, reader) = (Activity::default(), Identity { process: 999, tenant: 2 });
        (1..=SEATS as u64).for_each(|process| post(&mut card, &busy(process, START)));
        let seen = |after| {
            let all = card.others(reader, START + after);
            (all.len(), all.iter().filter(|it| it.is_busy).count())
        };
        assert_eq!([0, 2 * BELIEVED_FOR, 2 * KEPT_FOR].map(seen), [(128, 128), (128, 0), (0, 0)]);
        let late = busy(500, START + 2 * KEPT_FOR);
        post(&mut card, &late);
        assert_eq!(card.others(reader, late.beat), [late]);
    }

    #[test]
    fn a_seat_is_not_given_the_demand_of_the_last_to_sit_there() {
        let mut card = Activity::default();
        post(&mut card, &busy(SEATS as u64, START));
        card.0[FIRST_SEAT] = 3;
        assert_eq!(card.others(Identity { process: 9, tenant: 9 }, START)[0].demand, None);
    }
}
