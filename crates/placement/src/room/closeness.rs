//! The order in which a gang takes nodes, so that its members are as close together as they can be.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use aliquot_model::{Card, Load, NodeAccount, Request};

use crate::search::fit::fit;
use crate::search::instances::offer;

/// More members than this on one card make no domain a better choice.
const MOST_ON_A_CARD: usize = 64;

pub(super) struct Site<'a> {
    pub node: &'a str,
    /// How many members it has room for.
    pub seats: usize,
    /// Its value for each label, the closest first.
    pub domains: Vec<Option<&'a str>>,
}

impl<'a> Site<'a> {
    /// Level 0 is the node itself. One that lacks a label is a domain of its own.
    fn domain(&self, level: usize) -> (bool, &'a str) {
        let labelled = level.checked_sub(1).and_then(|at| *self.domains.get(at)?);
        (labelled.is_some(), labelled.unwrap_or(self.node))
    }
}

type Sites<'a, 'b> = Vec<&'b Site<'a>>;

/// An estimate, for a node that has room for one such pod.
pub(super) fn seats(request: &Request, account: &NodeAccount) -> usize {
    let asks = || request.asks.iter().map(|each| &each.ask);
    let Some(ask) = asks().max_by_key(|ask| (ask.count, ask.memory)) else { return 1 };
    let on_card = |card: &Card| {
        let next = |beside: &Load| {
            Some(beside.plus(fit(request, ask, account, card, *beside).ok()?.into()))
        };
        let shares =
            std::iter::successors(Some(Load::default()), next).skip(1).take(MOST_ON_A_CARD);
        shares.count().max(offer(request, ask, account, card).map_or(0, |(_, times)| times))
    };
    let shares: usize = account.cards().iter().map(on_card).sum();
    let (free, host) = (account.free_host(), request.host);
    let by_host = [(free.millicores, host.millicores), (free.memory.0, host.memory.0)];
    let by_host = by_host
        .into_iter()
        .filter_map(|(free, each)| usize::try_from(free.checked_div(each)?).ok());
    by_host
        .fold(shares / asks().map(|it| it.count as usize).sum::<usize>().max(1), usize::min)
        .max(1)
}

/// `sites` come in the policy's order. `anchors` have members already.
pub(super) fn order<'a>(sites: &[Site<'a>], anchors: &[Site<'a>], members: usize) -> Vec<&'a str> {
    let levels = 1 + sites.first().map_or(0, |it| it.domains.len());
    let roomy = sites.iter().filter(|it| it.seats > 0).collect();
    let chosen = if anchors.is_empty() { gather(roomy, levels, members) } else { Vec::new() };
    let near: HashSet<_> = (chosen.iter().copied().chain(anchors))
        .flat_map(|site| (0..levels).map(|level| (level, site.domain(level))))
        .collect();
    let taken: HashSet<_> = chosen.iter().map(|it| it.node).collect();
    let mut rest: Sites = sites.iter().filter(|it| !taken.contains(it.node)).collect();
    rest.sort_by_cached_key(|site| {
        (0..levels).take_while(|at| !near.contains(&(*at, site.domain(*at)))).count()
    });
    chosen.into_iter().chain(rest).map(|it| it.node).collect()
}

/// The fewest domains that seat `members`, at each of the first `levels` from the widest down.
fn gather<'a, 'b>(sites: Sites<'a, 'b>, levels: usize, mut members: usize) -> Sites<'a, 'b> {
    for level in 0..levels {
        let mut enough = domains(&sites, level).into_iter().filter(|(seats, _)| *seats >= members);
        // Among nodes the policy chooses. Of the wider domains the large are kept for larger gangs.
        let best = if level == 0 { enough.next() } else { enough.min_by_key(|(seats, _)| *seats) };
        if let Some((_, domain)) = best {
            return if level == 0 { domain } else { gather(domain, level, members) };
        }
    }
    let mut largest_first = domains(&sites, levels.saturating_sub(1));
    largest_first.sort_by_key(|(seats, _)| Reverse(*seats));
    let (mut chosen, mut rest) = (Sites::new(), Sites::new());
    for (seats, domain) in largest_first {
        if rest.is_empty() && seats < members {
            members -= seats;
            chosen.extend(domain);
        } else {
            rest.extend(domain);
        }
    }
    if !rest.is_empty() {
        rest.sort_by_key(|site| std::ptr::from_ref(*site));
        chosen.extend(gather(rest, levels, members));
    }
    chosen
}

/// Each with its seats, in the order of their first sites.
fn domains<'a, 'b>(sites: &Sites<'a, 'b>, level: usize) -> Vec<(usize, Sites<'a, 'b>)> {
    let (mut all, mut positions) = (Vec::<(usize, Sites)>::new(), HashMap::new());
    for site in sites {
        let at = *positions.entry(site.domain(level)).or_insert(all.len());
        all.resize_with(all.len().max(at + 1), Default::default);
        all[at].0 += site.seats;
        all[at].1.push(site);
    }
    all
}
