//! How much of a node's worth one pod would destroy.

use aliquot_model::{Card, Compute, Host, Load, Mib, NodeAccount, Request};

use super::forecast::Forecast;
use super::mix::Demand;
use super::node::{Kind, Node, Seat, Stock};

/// What the best link saves a pod of several cards over none, as against about 3 for a card.
const LINK_WORTH: f32 = 0.3;

struct Want {
    cards: u32,
    /// By kind.
    takes: Vec<Option<(Mib, Compute)>>,
}

/// It estimates, and ignores the lists of ids and indexes. What fits is decided by placement.
pub(crate) struct Bid<'a> {
    forecast: &'a Forecast,
    kinds: &'a [Kind],
    host: Host,
    wants: Vec<Want>,
    /// The least that it needs of one card.
    least: (Mib, Compute),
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
        Some(Self { forecast, kinds, host, wants, least, seats, stocks })
    }

    pub(super) fn view(&self, account: &NodeAccount) -> Node {
        let mut node = Node::of(account, self.kinds);
        self.forecast.appraise(&mut node);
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
                cheapest(self.forecast, want, &node.seats, &node.stocks, host)?.0
            }
            _ => self.seat_all(node, host)?,
        };
        let is_linked = self.wants.iter().any(|want| want.cards > 1);
        Some(node.worth - left - if is_linked { LINK_WORTH * node.linkage } else { 0.0 })
    }

    /// What the node is then worth.
    fn seat_all(&mut self, node: &Node, host: Host) -> Option<f32> {
        let Self { forecast, wants, seats, stocks, .. } = self;
        seats.clone_from(&node.seats);
        stocks.clone_from(&node.stocks);
        for want in wants.iter() {
            // A container's cards differ, so each that it takes moves out of its reach.
            for taken in 0..want.cards as usize {
                let (_, at, after) = cheapest(forecast, want, seats.get(taken..)?, stocks, host)?;
                let before = std::mem::replace(&mut seats[taken + at], after);
                seats[taken..=taken + at].rotate_right(1);
                let stock = stocks.iter_mut().find(|stock| stock.kind == after.kind)?;
                stock.offer = stock.offer - before.offer + after.offer;
            }
        }
        Some(stocks.iter().map(|stock| forecast.worth(stock, host)).sum())
    }

    /// For each card of `account`, what the pod would cost there, given its load on that card.
    pub fn card_losses(
        &self,
        account: &NodeAccount,
    ) -> impl Fn(&Card, Load) -> Option<f32> + use<'a> {
        let (forecast, kinds, node) = (self.forecast, self.kinds, self.view(account));
        let host = node.host.checked_sub(self.host).unwrap_or_default();
        move |card, load| {
            let mut seat = Seat::of(card, kinds)?;
            seat.offer = forecast.offer(&seat);
            let compute = if load.exclusive { Compute::WHOLE } else { load.compute };
            let stock = node.stocks.iter().find(|stock| stock.kind == seat.kind)?;
            Some(
                forecast.worth(stock, host)
                    - seated(forecast, &seat, (load.memory, compute), stock, host)?.0,
            )
        }
    }
}

/// What the stock is worth with a share on `seat`, and what is left of that.
fn seated(
    forecast: &Forecast,
    seat: &Seat,
    take: (Mib, Compute),
    stock: &Stock,
    host: Host,
) -> Option<(f32, Seat)> {
    let mut after = seat.after(take).filter(|_| seat.is_idle || take.1 < Compute::WHOLE)?;
    after.offer = forecast.offer(&after);
    let offer = stock.offer - seat.offer + after.offer;
    Some((forecast.worth(&Stock { offer, ..*stock }, host), after))
}

/// The node's worth after the best of `seats`, that seat's position, and what is left of it.
fn cheapest(
    forecast: &Forecast,
    want: &Want,
    seats: &[Seat],
    stocks: &[Stock],
    host: Host,
) -> Option<(f32, usize, Seat)> {
    let mut best: Option<(f32, usize, Seat)> = None;
    for stock in stocks {
        let Some(take) = want.takes.get(stock.kind).copied().flatten() else { continue };
        let others = stocks.iter().filter(|other| other.kind != stock.kind);
        let others: f32 = others.map(|other| forecast.worth(other, host)).sum();
        for (at, seat) in seats.iter().enumerate() {
            if seat.kind != stock.kind || seat.memory < take.0 || seats[..at].last() == Some(seat) {
                continue;
            }
            let Some((worth, after)) = seated(forecast, seat, take, stock, host) else { continue };
            if best.is_none_or(|(most, ..)| others + worth > most) {
                best = Some((others + worth, at, after));
            }
        }
    }
    best
}
