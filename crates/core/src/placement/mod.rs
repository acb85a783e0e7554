//! The one placement loop: which node, and which cards on it. A placement is not a reservation.

mod fit;
mod misfit;
mod policy;
mod search;
#[cfg(test)]
mod tests;

pub use misfit::{CardMisfit, Misfit};
pub use policy::Policy;

use crate::assignment::Assignment;
use crate::books::{Holding, NodeBook};
use crate::load::Footprint;
use crate::request::Request;
use policy::Cost;
use search::Search;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: String,
    pub assignment: Assignment,
}

impl Placement {
    pub fn holding(&self, request: &Request) -> Holding {
        Holding::Cards(Footprint::new(&self.assignment, request.containers()))
    }
}

/// Picks the cheapest of `nodes` that `allowed` accepts. Ties go to the first name, so the
/// order of `nodes` does not matter.
pub fn place<'a>(
    request: &Request,
    policy: Policy,
    nodes: impl Iterator<Item = (&'a str, &'a NodeBook)>,
    mut allowed: impl FnMut(&str) -> bool,
) -> Option<Placement> {
    let mut search = Search::new(request, policy);
    // Most of a fleet is in one of a few states, so recent verdicts are remembered.
    let mut recent: [Option<(u64, Option<Cost>)>; 256] = [None; 256];
    let mut best: Option<(Cost, &str, &NodeBook)> = None;
    for (name, book) in nodes {
        let memo = &mut recent[usize::from(book.likeness().to_le_bytes()[0])];
        let cost = match *memo {
            Some((likeness, cost)) if likeness == book.likeness() => cost,
            _ => memo.insert((book.likeness(), search.run(book))).1,
        };
        let Some(cost) = cost else { continue };
        if best.is_none_or(|(least, first, _)| (cost, name) < (least, first)) && allowed(name) {
            best = Some((cost, name, book));
        }
    }
    let (_, name, book) = best?;
    search.run(book)?;
    Some(Placement { node: name.to_owned(), assignment: search.assignment(book) })
}

/// Why `request` does not fit a node, given that it does not.
pub fn explain(request: &Request, book: Option<&NodeBook>) -> Misfit {
    fit::first_obstacle(request, book.unwrap_or(&NodeBook::default())).unwrap_or(Misfit::Together)
}
