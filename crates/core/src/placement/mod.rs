//! The one placement loop: which node, and which cards on it. A placement is not a reservation.

mod explain;
mod fit;
mod linked;
mod misfit;
mod policy;
mod search;
#[cfg(test)]
mod tests;

pub use misfit::{CardMisfit, Misfit};
use policy::Cost;
pub use policy::{Packing, Policy, Weights};
use search::{Effort, Search};

use crate::assignment::Assignment;
use crate::books::{Books, Claim, Holding, NodeBook};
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
        Holding::Cards(Claim::new(&self.assignment, request.containers(), request))
    }
}

/// Judges nodes for one pod, on the books as they stand.
pub struct Placer<'a> {
    search: Search<'a>,
    /// The least that its largest containers need of one card.
    least: (Mib, Compute),
    /// Most of a fleet is in one of a few states, so recent verdicts are kept by likeness. It is
    /// empty for a pod that tells such nodes apart.
    recent: Vec<Option<(u64, Option<Cost>)>>,
}

impl<'a> Placer<'a> {
    /// `policy` is the cluster's, which the pod's own overrides.
    pub fn new(request: &'a Request, policy: Policy, books: &Books) -> Self {
        let is_particular =
            request.wishes.apart || request.wishes.lists.iter().any(List::names_ids);
        let mut allowances = books.allowances(&request.tenant);
        allowances.retain(|it| request.wants(it.meter().vendor));
        let asks = || request.asks.iter().map(|each| each.ask);
        let memory = asks().map(|ask| ask.memory.of(Mib(1))).max().unwrap_or_default();
        Self {
            least: (memory, asks().map(|ask| ask.compute).max().unwrap_or_default()),
            search: Search::new(request, request.wishes.policy.or(policy), allowances),
            recent: if is_particular { Vec::new() } else { vec![None; 256] },
        }
    }

    /// Picks the cheapest of `nodes` that `allowed` accepts. Ties go to the first name, so the
    /// order of `nodes` does not matter.
    pub fn best<'b>(
        &mut self,
        nodes: impl Iterator<Item = (&'b str, &'b NodeBook)>,
        mut allowed: impl FnMut(&str) -> bool,
    ) -> Option<Placement> {
        let mut best: Option<(Cost, &str, &NodeBook)> = None;
        for (name, book) in nodes {
            let Some(cost) = self.cost(book) else { continue };
            if best.is_none_or(|(least, first, _)| (cost, name) < (least, first)) && allowed(name) {
                best = Some((cost, name, book));
            }
        }
        let (_, name, book) = best?;
        // Other first choices can run into the limit on dead ends.
        self.search.run(book, Effort::Thorough).or_else(|| self.search.run(book, Effort::Quick))?;
        Some(Placement { node: name.to_owned(), assignment: self.search.assignment(book) })
    }

    /// Those of `nodes` that have room, in the order in which [`Self::best`] would take them.
    pub fn rank<'b>(
        &mut self,
        nodes: impl Iterator<Item = (&'b str, &'b NodeBook)>,
    ) -> Vec<&'b str> {
        let mut costs: Vec<_> =
            nodes.filter_map(|(name, book)| Some((self.cost(book)?, name))).collect();
        costs.sort_unstable();
        costs.into_iter().map(|(_, name)| name).collect()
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
