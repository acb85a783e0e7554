//! How much of a node's worth one pod would destroy.

use aliquot_model::{Card, Compute, Host, Load, Mib, NodeAccount, Request};
use itertools::Itertools;

use super::forecast::Forecast;
use super::mix::Demand;
use super::node::{Kind, Node, Seat, Stock};
use super::premium::Premium;

/// What the best link saves a pod of several cards over none, as against about 3 for a card.
const LINK_WORTH: f32 = 0.3;

struct Want {
    cards: u32,
    /// By kind.
    takes: Vec<Option<(Mib, Compute)>>,
}

#[derive(Clone, Copy)]
struct Prices<'a> {
    forecast: &'a Forecast,
    premium: Premium,
}

/// It estimates, and ignores the lists of ids and indexes. What fits is decided by placement.
pub(crate) struct Bid<'a> {
    prices: Prices<'a>,
    kinds: &'a [Kind],
    host: Host,
    wants: Vec<Want>,
    /// The least that it needs of one card.
    least: (Mib, Compute),
    /// That of the least scarce kind that it can use.
    lowest_price: f32,
    seats: Vec<Seat>,
    stocks: Vec<Stock>,
}

impl<'a> Bid<'a> {
    pub(super) fn new(
        forecast: &'a Forecast,
        kinds: &'a [Kind],
        request: &Request,
    ) -> Option<Self> {
        let want = |demand: Demand| Want {
            cards: demand.cards,
            takes: kinds.iter().map(|kind| kind.take(&demand)).collect(),
        };
        let wants: Vec<_> = Demand::all_of(request)?.into_iter().map(want).collect();
        let mut least = (Mib(0), Compute::NONE);
        for want in &wants {
            let (memory, compute) = want.takes.iter().flatten().min()?;
            least = (least.0.max(*memory), least.1.max(*compute));
        }
        let (host, seats, stocks) = (request.host, Vec::new(), Vec::new());
        let prices = Prices { forecast, premium: Premium::default() };
        let usable = wants.iter().take(1).flat_map(|it| it.takes.iter().positions(Option::is_some));
        let lowest_price = usable.map(|kind| forecast.price(kind)).reduce(f32::min).unwrap_or(1.0);
        Some(Self { prices, kinds, host, wants, least, lowest_price, seats, stocks })
    }

    pub(super) fn with_premium(self, premium: Premium) -> Self {
        Self { prices: Prices { premium, ..self.prices }, ..self }
    }

    /// The part of the node's cards that pods like this one could still fill. That of a scarce kind
    /// counts for little, as it is other pods' to fill.
    pub(super) fn room_on(&self, node: &Node) -> f32 {
        let Some(want) = self.wants.first().filter(|_| self.may_fit(node)) else { return 0.0 };
        let (mut seats, mut room, mut size) = (0, 0.0, 0.0);
        for seat in &node.seats {
            let take = want.takes.get(seat.kind).copied().flatten();
            let Some(take) = take.filter(|it| seat.after(*it).is_some()) else { continue };
            let card = self.kinds[seat.kind].0.memory.0.max(1) as f32;
            (seats, room) = (seats + 1, room + seat.memory.0 as f32 / card);
            size = want.cards as f32 * take.0.0 as f32 / card;
        }
        let fed = |free: u64, each: u64| free.checked_div(each).unwrap_or(u64::MAX);
        let pods = fed(node.host.millicores, self.host.millicores)
            .min(fed(node.host.memory.0, self.host.memory.0));
        let part = if seats < want.cards { 0.0 } else { room.min(pods as f32 * size) / node.cards };
        part * (self.lowest_price / node.price).powi(2)
    }

    pub(super) fn view(&self, account: &NodeAccount) -> Node {
        let mut node = Node::of(account, self.kinds);
        self.prices.forecast.appraise(&mut node);
        node
    }

    pub(super) fn may_fit(&self, Node { most, host, .. }: &Node) -> bool {
        self.least.0 <= most.0 && self.least.1 <= most.1 && host.checked_sub(self.host).is_some()
    }

    /// Each card is the cheapest in its turn. `None` if the pod does not seem to fit.
    pub(super) fn loss(&mut self, node: &Node) -> Option<f32> {
        let host = node.host.checked_sub(self.host)?;
        let left = match (&self.wants[..], &node.stocks[..]) {
            // The commonest case needs no copy of the node.
            ([want @ Want { cards: 1, .. }], [_]) => {
                cheapest(self.prices, want, &node.seats, &node.stocks, host)?.0
            }
            _ => self.seat_all(node, host)?,
        };
        let is_linked = self.wants.iter().any(|want| want.cards > 1);
        let links = if is_linked { LINK_WORTH * node.linkage } else { 0.0 };
        Some(node.worth - left - links + node.price * self.prices.premium.for_node(node))
    }

    /// What the node is then worth.
    fn seat_all(&mut self, node: &Node, host: Host) -> Option<f32> {
        let Self { prices, wants, seats, stocks, .. } = self;
        seats.clone_from(&node.seats);
        stocks.clone_from(&node.stocks);
        for want in wants.iter() {
            // A container's cards differ, so each that it takes moves out of its reach.
            for taken in 0..want.cards as usize {
                let (_, at, after) = cheapest(*prices, want, seats.get(taken..)?, stocks, host)?;
                let before = std::mem::replace(&mut seats[taken + at], after);
                seats[taken..=taken + at].rotate_right(1);
                let stock = stocks.iter_mut().find(|stock| stock.kind == after.kind)?;
                stock.offer = stock.offer - before.offer + after.offer;
            }
        }
        let idle = |stocks: &[Stock]| stocks.iter().map(|it| it.offer.idle).sum::<f32>();
        let opened = idle(&node.stocks) - idle(stocks);
        let premium = node.price * prices.premium.for_idle_card() * opened;
        Some(stocks.iter().map(|stock| prices.forecast.worth(stock, host)).sum::<f32>() - premium)
    }

    /// For each card of `account`, what the pod would cost there, given its load on that card.
    pub fn card_losses(
        &self,
        account: &NodeAccount,
    ) -> impl Fn(&Card, Load) -> Option<f32> + use<'a> {
        let (prices @ Prices { forecast, .. }, kinds, node) =
            (self.prices, self.kinds, self.view(account));
        let host = node.host.checked_sub(self.host).unwrap_or_default();
        move |card, load| {
            let mut seat = Seat::of(card, kinds)?;
            seat.offer = forecast.offer(&seat);
            let compute = if load.exclusive { Compute::WHOLE } else { load.compute };
            let stock = node.stocks.iter().find(|stock| stock.kind == seat.kind)?;
            Some(
                forecast.worth(stock, host)
                    - seated(prices, &seat, (load.memory, compute), stock, host)?.0,
            )
        }
    }
}

/// What the stock is worth with a share on `seat`, less any premium, and what is left of the seat.
fn seated(
    Prices { forecast, premium }: Prices,
    seat: &Seat,
    take: (Mib, Compute),
    stock: &Stock,
    host: Host,
) -> Option<(f32, Seat)> {
    let mut after = seat.after(take)?;
    after.offer = forecast.offer(&after);
    let offer = stock.offer - seat.offer + after.offer;
    let premium = f32::from(seat.is_idle) * forecast.price(seat.kind) * premium.for_idle_card();
    Some((forecast.worth(&Stock { offer, ..*stock }, host) - premium, after))
}

/// The node's worth after the best of `seats`, that seat's position, and what is left of it.
fn cheapest(
    prices: Prices,
    want: &Want,
    seats: &[Seat],
    stocks: &[Stock],
    host: Host,
) -> Option<(f32, usize, Seat)> {
    let mut best: Option<(f32, usize, Seat)> = None;
    for stock in stocks {
        let Some(take) = want.takes.get(stock.kind).copied().flatten() else { continue };
        let others = stocks.iter().filter(|other| other.kind != stock.kind);
        let others: f32 = others.map(|other| prices.forecast.worth(other, host)).sum();
        for (at, seat) in seats.iter().enumerate() {
            if seat.kind != stock.kind || seat.memory < take.0 || seats[..at].last() == Some(seat) {
                continue;
            }
            let Some((worth, after)) = seated(prices, seat, take, stock, host) else { continue };
            if best.is_none_or(|(most, ..)| others + worth > most) {
                best = Some((others + worth, at, after));
            }
        }
    }
    best
}
