//! The one placement loop: which node, and which cards on it. A placement is not a reservation.

mod explain;
mod fit;
mod linked;
mod misfit;
mod policy;
mod remedy;
mod search;
#[cfg(test)]
mod tests;

pub use fit::room;
pub use misfit::{CardMisfit, Cause, Misfit};
use policy::Cost;
pub use policy::{Packing, Policy, Weights};
pub use remedy::{Change, Remedy, remedies};
use search::{Effort, Search};

use crate::assignment::Assignment;
use crate::books::{Booking, Books, Holding, NodeBook};
use crate::headroom::{Bid, Outlook};
use crate::request::Request;
use crate::selection::List;
use crate::units::{Compute, Mib};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: String,
    pub assignment: Assignment,
}

impl Placement {
    pub fn holding(&self, request: &Request) -> Holding {
        Holding::Cards(Booking::new(&self.assignment, request.containers(), request))
    }
}

/// Judges nodes for one pod, on the books as they stand.
pub struct Placer<'a> {
    books: &'a Books,
    search: Search<'a>,
    /// What the pod destroys of a node's worth, and whether that chooses the node as well as the cards.
    bid: Option<Bid<'a>>,
    bids_for_nodes: bool,
    /// The least that its largest containers need of one card.
    least: (Mib, Compute),
    /// Most of a fleet is in one of a few states, so recent verdicts are kept by likeness. It is
    /// empty for a pod that tells such nodes apart.
    recent: Vec<Option<(u64, Option<Cost>)>>,
}

impl<'a> Placer<'a> {
    /// `policy` is the cluster's, which the pod's own overrides.
    pub fn new(request: &'a Request, policy: Policy, books: &'a Books) -> Self {
        let policy = request.wishes.policy.or(policy);
        let is_particular =
            request.wishes.apart || request.wishes.lists.iter().any(List::names_ids);
        let mut allowances = books.allowances(&request.tenant);
        allowances.retain(|it| request.wants(it.meter().vendor));
        let asks = || request.asks.iter().map(|each| each.ask);
        let memory = asks().map(|ask| ask.memory.of(Mib(1))).max().unwrap_or_default();
        Self {
            least: (memory, asks().map(|ask| ask.compute).max().unwrap_or_default()),
            books,
            bid: books.outlook().bid(request),
            bids_for_nodes: policy.node.is_none() && !policy.links_first,
            search: Search::new(request, policy, allowances),
            recent: if is_particular { Vec::new() } else { vec![None; 256] },
        }
    }

    /// Picks the cheapest node that `allowed` accepts, and its cards.
    pub fn best(&mut self, mut allowed: impl FnMut(&str) -> bool) -> Option<Placement> {
        let books = self.books;
        for shortlist in [Outlook::sample, Outlook::all] {
            let Some(bid) = self.bid.as_mut().filter(|_| self.bids_for_nodes) else { break };
            let shortlist = shortlist(books.outlook(), bid);
            for name in books.outlook().by_cost(bid, &shortlist) {
                if let Some(book) = books.node(name).filter(|book| allowed(name) && self.fits(book))
                {
                    return self.on(name, book);
                }
            }
        }
        // With another policy, and for what headroom does not weigh. Ties go to the first name.
        let mut best: Option<(Cost, &str, &NodeBook)> = None;
        for (name, book) in books.nodes() {
            let Some(cost) = self.cost(book).filter(|_| book.has_inventory()) else { continue };
            if best.is_none_or(|(least, ..)| cost < least) && allowed(name) {
                best = Some((cost, name, book));
            }
        }
        best.and_then(|(_, name, book)| self.on(name, book))
    }

    /// Picks the cards on one node.
    pub fn on(&mut self, name: &str, book: &NodeBook) -> Option<Placement> {
        self.search.losses = self.bid.as_ref().map(|bid| Box::new(bid.card_losses(book)) as _);
        let found = self.search.run(book, Effort::Thorough);
        self.search.losses = None;
        // Other first choices can run into the limit on dead ends.
        found.or_else(|| self.search.run(book, Effort::Quick))?;
        Some(Placement { node: name.to_owned(), assignment: self.search.assignment(book) })
    }

    /// Those of `nodes` that have room, the cheapest first.
    pub fn rank<'b>(
        &mut self,
        nodes: impl Iterator<Item = (&'b str, &'b NodeBook)>,
    ) -> Vec<&'b str> {
        let mut costs = Vec::new();
        for (name, book) in nodes {
            let Some(cost) = self.cost(book) else { continue };
            let bid = self.bid.as_mut().filter(|_| self.bids_for_nodes);
            let loss = bid.and_then(|bid| self.books.outlook().cost(bid, name, book));
            costs.push((loss.unwrap_or(f32::INFINITY), (cost, name)));
        }
        costs.sort_unstable_by(|one, other| one.0.total_cmp(&other.0).then(one.1.cmp(&other.1)));
        costs.into_iter().map(|(_, (_, name))| name).collect()
    }

    pub fn fits(&mut self, book: &NodeBook) -> bool {
        self.cost(book).is_some()
    }

    /// Why the pod does not fit a node, given that it does not.
    pub fn explain(&mut self, book: Option<&NodeBook>) -> Misfit {
        explain::misfit(&mut self.search, book.unwrap_or(&NodeBook::default()))
    }

    fn cost(&mut self, book: &NodeBook) -> Option<Cost> {
        if !book.may_have(self.least) {
            return None;
        }
        match self.recent.get_mut(usize::from(book.likeness().to_le_bytes()[0])) {
            Some(Some((likeness, cost))) if *likeness == book.likeness() => *cost,
            Some(memo) => memo.insert((book.likeness(), self.search.run(book, Effort::Quick))).1,
            None => self.search.run(book, Effort::Quick),
        }
    }
}
