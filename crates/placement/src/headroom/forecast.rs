//! What a node is worth: the GPU that pods like the recent ones could still use on it.

use std::collections::BTreeMap;

use aliquot_model::{Compute, Host, Mib};

use super::gaps::{Cell, Fillers, Gaps};
use super::mix::Mix;
use super::node::{Kind, Node, Seat, Stock};
use super::non_gpu::NonGpuLoad;
use super::offer::Offer;
use super::scarcity;

/// The worth of free GPU, apart from any demand's headroom.
const BASE_WORTH: f32 = 2.0;

/// Pods go on coming when no card is idle: enough for this part of all cards, and for a few more.
const HORIZON: f64 = 0.02;
const LEAST_HORIZON: f64 = 8.0;

/// A few pods say little of the next, and a small fleet cannot spare the cards that they would open.
/// So the gap prices count in full only once the pods seen and the cards come to this many.
const ENOUGH_TO_TRUST: f64 = 200.0;

/// For scarcity, so much of a gap counts as free. So do this part of all cards and half a card,
/// as some of a kind that is full will come free.
const GAP_USE: f32 = 0.5;
const TURNOVER: f32 = 0.02;

/// The sums over demands are taken this many at a time, which lets the compiler vectorise them.
const LANES: usize = 8;

/// How much GPU one demand takes for each unit of CPU and of memory.
#[derive(Clone, Copy, Debug, Default)]
struct Appetite {
    cards: f32,
    per_cpu: f32,
    per_memory: f32,
}

/// What is left for idle cards, once the gaps have what their pods will need of the host.
#[derive(Clone, Copy)]
struct Room {
    idle: f32,
    usable_gaps: f32,
    cpu: f32,
    memory: f32,
}

impl Room {
    fn new(Stock { part, offer, most_cpu, .. }: &Stock, host: Host) -> Self {
        let (cpu, memory) =
            (part * least(host.millicores as f32, *most_cpu), part * host.memory.0 as f32);
        let met = least(least(cpu / offer.cpu.max(1.0), memory / offer.memory.max(1.0)), 1.0);
        let (cpu, memory) =
            ((cpu - met * offer.cpu).max(0.0), (memory - met * offer.memory).max(0.0));
        Self { idle: offer.idle, usable_gaps: met * offer.gaps, cpu, memory }
    }

    /// The idle GPU that the CPU and memory can feed.
    fn fed(self, per_cpu: f32, per_memory: f32) -> f32 {
        least(least(self.cpu * per_cpu, self.memory * per_memory), self.idle)
    }

    /// How much of the idle cards pods of one demand could still take.
    #[expect(clippy::cast_possible_truncation, reason = "it rounds down to whole pods")]
    fn headroom(self, Appetite { cards, per_cpu, per_memory }: Appetite) -> f32 {
        let fed = self.fed(per_cpu, per_memory);
        if cards > 1.0 { (fed / cards) as i32 as f32 * cards } else { fed }
    }
}

/// `f32::min` also handles NaN, which none of these can be, and that keeps it out of vectors.
fn least(one: f32, other: f32) -> f32 {
    if one < other { one } else { other }
}

/// The demands that one kind of card can serve, each with its weight.
#[derive(Clone, Debug, Default)]
struct Market {
    card: Mib,
    /// Its card's memory over the fleet's mean, so that a small pod does not look cheapest on a large card.
    scale: f32,
    /// From 1, as it is scarcer than other kinds.
    price: f32,
    /// Which of the forecast's gaps.
    gaps: usize,
    one_card_weight: f32,
    /// Weights, and the two appetites.
    one_card: Vec<[[f32; LANES]; 3]>,
    several_cards: Vec<(f32, Appetite)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Forecast {
    /// By kind.
    markets: Vec<Market>,
    /// For each size of card.
    gaps: Vec<(Mib, Gaps)>,
    pub non_gpu: NonGpuLoad,
}

impl Forecast {
    /// Whether it has a market for each of these.
    pub fn covers(&self, kinds: &[Kind]) -> bool {
        self.markets.len() == kinds.len()
    }

    pub fn price(&self, kind: usize) -> f32 {
        self.markets.get(kind).map_or(1.0, |it| it.price)
    }

    #[inline]
    pub fn offer(&self, seat: &Seat) -> Offer {
        match self.markets.get(seat.kind) {
            _ if seat.is_idle => Offer { idle: 1.0, ..Offer::default() },
            Some(Market { card, gaps, .. }) if seat.compute > Compute::NONE => {
                self.gaps[*gaps].1.offer(Cell::of(seat.memory, seat.compute, *card))
            }
            _ => Offer::default(),
        }
    }

    #[inline]
    pub fn worth(&self, stock: &Stock, host: Host) -> f32 {
        let Some(market) = self.markets.get(stock.kind) else { return 0.0 };
        let room = Room::new(stock, host);
        let mut sums = [0.0; LANES];
        if room.idle > 0.5 {
            for [weights, per_cpu, per_memory] in &market.one_card {
                (0..LANES)
                    .for_each(|at| sums[at] += weights[at] * room.fed(per_cpu[at], per_memory[at]));
            }
            let fitting = market.several_cards.iter().take_while(|(_, it)| it.cards <= room.idle);
            sums[0] += fitting.map(|(weight, it)| weight * room.headroom(*it)).sum::<f32>();
        }
        let headroom = sums.iter().sum::<f32>() + market.one_card_weight * room.usable_gaps;
        let worth = BASE_WORTH * (stock.offer.idle + stock.offer.gaps) + headroom;
        market.price * market.scale * worth
    }

    pub fn appraise(&self, node: &mut Node) {
        self.set_offers(node);
        self.set_worth(node);
    }

    fn set_worth(&self, node: &mut Node) {
        node.worth = node.stocks.iter().map(|stock| self.worth(stock, node.host)).sum();
        let price: f32 = node.stocks.iter().map(|it| it.part * self.price(it.kind)).sum();
        node.price = price.max(1.0);
    }

    fn set_offers(&self, Node { seats, stocks, allocatable_cpu, .. }: &mut Node) {
        seats.iter_mut().for_each(|seat| seat.offer = self.offer(seat));
        for stock in stocks {
            stock.most_cpu = (1.0 - self.non_gpu.level) * *allocatable_cpu;
            let own = seats.iter().filter(|seat| seat.kind == stock.kind);
            stock.offer = own.fold(Offer::default(), |sum, seat| sum + seat.offer);
        }
    }

    /// Learns anew from the mix, and appraises `nodes`, each of which stands for so many.
    /// `cards` has how many there are of each kind.
    pub fn renew(
        &mut self,
        mix: &Mix,
        kinds: &[Kind],
        cards: &[f32],
        nodes: &mut [(&mut Node, f32)],
    ) {
        let memory = kinds.iter().zip(cards).map(|(kind, count)| kind.0.memory.0 as f32 * count);
        let mean = memory.sum::<f32>() / cards.iter().sum::<f32>().max(1.0);
        self.markets.clear();
        for Kind(device) in kinds {
            let card = device.bookable();
            let gaps =
                self.gaps.iter().position(|(size, _)| *size == card).unwrap_or(self.gaps.len());
            self.gaps.extend((gaps == self.gaps.len()).then(|| (card, Gaps::default())));
            let scale = device.memory.0 as f32 / mean.max(1.0);
            self.markets.push(Market { card, scale, gaps, ..Market::default() });
        }
        (0..self.gaps.len()).for_each(|table| self.reprice(table, mix, kinds, cards, nodes));
        nodes.iter_mut().for_each(|(node, _)| self.set_offers(node));
        self.price_kinds(mix, kinds, cards, nodes);
        self.weigh(mix, kinds, cards, nodes);
        nodes.iter_mut().for_each(|(node, _)| self.set_worth(node));
    }

    fn price_kinds(
        &mut self,
        mix: &Mix,
        kinds: &[Kind],
        cards: &[f32],
        nodes: &[(&mut Node, f32)],
    ) {
        let mut free: Vec<_> = cards.iter().map(|count| TURNOVER * count + 0.5).collect();
        for (node, copies) in nodes {
            for seat in &node.seats {
                let gap = size((seat.memory, Compute::NONE), self.markets[seat.kind].card);
                free[seat.kind] += copies * if seat.is_idle { 1.0 } else { GAP_USE * gap };
            }
        }
        free.iter_mut().zip(&self.markets).for_each(|(free, market)| *free *= market.scale);
        let mut asked = BTreeMap::new();
        for (demand, count) in mix.counts() {
            let amount = |(kind, market): (usize, &Market)| {
                Some((kind, market.scale * size(kinds[kind].take(demand)?, market.card)))
            };
            let (usable, amounts): (Vec<_>, Vec<_>) =
                self.markets.iter().enumerate().filter_map(amount).unzip();
            let mean = amounts.iter().sum::<f32>() / amounts.len().max(1) as f32;
            if mean > 0.0 {
                *asked.entry(usable).or_default() += count * demand.cards as f32 * mean;
            }
        }
        let prices = scarcity::prices(&asked, &free);
        self.markets.iter_mut().zip(prices).for_each(|(market, price)| market.price = price);
    }

    /// Expects as many pods as would fill the idle cards.
    fn reprice(
        &mut self,
        table: usize,
        mix: &Mix,
        kinds: &[Kind],
        cards: &[f32],
        nodes: &[(&mut Node, f32)],
    ) {
        let (card, is_own) = (self.gaps[table].0, |kind: usize| self.markets[kind].gaps == table);
        let own = || (0..kinds.len()).filter(|kind| is_own(*kind));
        let (mut to_fill, mut gaps) = (
            LEAST_HORIZON + HORIZON * own().map(|it| f64::from(cards[it])).sum::<f64>(),
            Vec::new(),
        );
        for (node, copies) in nodes {
            for seat in node.seats.iter().filter(|seat| is_own(seat.kind)) {
                match seat.is_idle {
                    true => to_fill += f64::from(*copies),
                    false => {
                        gaps.push((Cell::of(seat.memory, seat.compute, card), f64::from(*copies)))
                    }
                }
            }
        }
        let takes = mix.counts().filter_map(|(demand, count)| {
            Some((demand, f64::from(count), own().find_map(|kind| kinds[kind].take(demand))?))
        });
        let takes: Vec<_> = takes.collect();
        let asked = takes
            .iter()
            .map(|(it, count, take)| count * f64::from(it.cards as f32 * size(*take, card)));
        let scale = to_fill / asked.sum::<f64>();
        let mut expected = BTreeMap::<_, Fillers>::new();
        for (demand, count, take) in takes.into_iter().filter(|(.., take)| size(*take, card) < 1.0)
        {
            let (fillers, pods) =
                (expected.entry(Cell::of(take.0, take.1, card)).or_default(), count * scale);
            fillers.count += pods * f64::from(demand.cards);
            fillers.cpu += pods * demand.host.millicores as f64;
            fillers.memory += pods * demand.host.memory.0 as f64;
        }
        expected.retain(|_, fillers| fillers.count > 0.0);
        let trust = (mix.seen as f64 + f64::from(cards.iter().sum::<f32>())) / ENOUGH_TO_TRUST;
        self.gaps[table].1.reprice(expected, &gaps, trust.min(1.0));
    }

    /// A demand with few places left counts for more.
    fn weigh(&mut self, mix: &Mix, kinds: &[Kind], counts: &[f32], nodes: &[(&mut Node, f32)]) {
        let mut rooms = vec![(0.0, Vec::new()); kinds.len()];
        for (node, copies) in nodes {
            for stock in &node.stocks {
                let (room, (gaps, with_idle)) =
                    (Room::new(stock, node.host), &mut rooms[stock.kind]);
                *gaps += copies * room.usable_gaps;
                with_idle.extend((room.idle > 0.0).then_some((room, *copies)));
            }
        }
        let (mut weighted, mut total) = (vec![Vec::new(); kinds.len()], f32::MIN_POSITIVE);
        for (demand, count) in mix.counts() {
            let (mut served, mut supply, mut shares, mut cards_served) =
                (Vec::new(), 0.0, 0.0, 0.0);
            for (kind, (market, (gaps, with_idle))) in self.markets.iter().zip(&rooms).enumerate() {
                let Some(take) = kinds[kind].take(demand) else { continue };
                let (cards, size) = (demand.cards as f32, size(take, market.card));
                let per = |amount: u64| cards * size / amount.max(1) as f32;
                let (per_cpu, per_memory) =
                    (per(demand.host.millicores), per(demand.host.memory.0));
                let appetite = Appetite { cards, per_cpu, per_memory };
                let idle: f32 =
                    with_idle.iter().map(|(room, copies)| copies * room.headroom(appetite)).sum();
                supply += market.scale * (idle + if demand.cards == 1 { *gaps } else { 0.0 });
                shares += counts[kind] * market.scale * size;
                cards_served += counts[kind];
                served.push((kind, appetite));
            }
            let weight = count * shares / f32::max(cards_served, 1.0) / (1.0 + supply);
            total += weight;
            served.into_iter().for_each(|(kind, appetite)| weighted[kind].push((weight, appetite)));
        }
        for (market, mut demands) in self.markets.iter_mut().zip(weighted) {
            demands.iter_mut().for_each(|(weight, _)| *weight /= total);
            demands.sort_by(|one, other| one.1.cards.total_cmp(&other.1.cards));
            market.several_cards =
                demands.split_off(demands.partition_point(|(_, it)| it.cards <= 1.0));
            market.one_card_weight = demands.iter().map(|(weight, _)| weight).sum();
            let lanes = |chunk: &[(f32, Appetite)]| {
                let lane = |at| chunk.get(at).copied().unwrap_or_default();
                let column =
                    |field: fn((f32, Appetite)) -> f32| std::array::from_fn(|at| field(lane(at)));
                [column(|it| it.0), column(|it| it.1.per_cpu), column(|it| it.1.per_memory)]
            };
            market.one_card = demands.chunks(LANES).map(lanes).collect();
        }
    }
}

/// The larger of a share's two fractions of a card.
fn size((memory, compute): (Mib, Compute), card: Mib) -> f32 {
    (memory.0 as f32 / card.0.max(1) as f32)
        .max(compute.0 as f32 / Compute::WHOLE.0 as f32)
        .min(1.0)
}
