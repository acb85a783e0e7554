//! The one placement loop: which node, and which cards on it. A placement is not a reservation.

use std::ops::Bound::{Excluded, Unbounded};

use aliquot_model::request::selection::List;
use aliquot_model::{
    Assignment, Card, Compute, ContainerAsk, DeviceId, Grant, Holder, Load, Mib, NodeAccount,
    Policy, Request,
};

use crate::explain;
use crate::headroom::Bid;
use crate::headroom::outlook::Outlook;
use crate::search::cards::{Effort, Search};
use crate::search::cost::Cost;
use crate::search::fit::fit;
use crate::search::instances::{self, Size};
use crate::state::ClusterState;
use crate::unfit::Unfit;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: String,
    pub assignment: Assignment,
}

impl Placement {
    pub fn holder(&self, request: &Request) -> Holder {
        Holder::pod(&self.assignment, request.containers(), request)
    }

    /// Whether the pod could still have just these cards. `account` must not count the pod itself.
    pub fn stands(&self, request: &Request, account: &NodeAccount) -> bool {
        let is_met = |each: &ContainerAsk| {
            let fits = |grant: &Grant| {
                let card = account.cards().iter().find(|it| it.device.id == grant.id);
                // Compute is added up below. A share that needs none keeps its place beside later pods that took it all.
                let card = card.map(|it| Card {
                    load: Load { compute: Compute::NONE, ..it.load },
                    ..it.clone()
                });
                card.is_some_and(|card| match grant.share.place() {
                    Some(place) => {
                        instances::profile(request, &each.ask, account, &card, Load::default())
                            .is_ok()
                            && Size::of(&each.ask).is_held_at(place, &card)
                    }
                    None => {
                        fit(request, &each.ask, account, &card, Load::default()) == Ok(grant.share)
                    }
                })
            };
            let grants = self.assignment.containers.get(&each.container);
            grants.is_some_and(|all| all.len() == each.ask.count as usize && all.iter().all(fits))
        };
        let allocation = self.holder(request).allocation;
        let carries = |(id, own): (&DeviceId, Load)| {
            account.cards().iter().any(|Card { device, load, places, .. }| {
                device.id == *id
                    && own.fits_beside(*load, device)
                    && allocation.has_places_beside(device, places.iter().copied())
            })
        };
        account.unaccounted().is_none()
            && self.assignment.containers.len() == request.asks.len()
            && request.asks.iter().all(is_met)
            && allocation.iter().all(carries)
    }
}

/// Which of its namespace's quotas a pod is held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bounds {
    /// It takes the place of a pod that is counted already.
    None,
    Caps,
    CapsAndGuarantees,
}

/// What all else but its cards says of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access<'a> {
    Open,
    Closed,
    /// So is every node after it, up to the one of this name. Names mostly sort by zone.
    ClosedThrough(&'a str),
}

/// Judges nodes for one pod, on the cluster state as it stands.
pub struct Placer<'a> {
    cluster: &'a ClusterState,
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
    pub fn new(request: &'a Request, policy: Policy, cluster: &'a ClusterState) -> Self {
        Self::within(Bounds::Caps, request, policy, cluster)
    }

    pub(crate) fn within(
        bounds: Bounds,
        request: &'a Request,
        policy: Policy,
        cluster: &'a ClusterState,
    ) -> Self {
        let policy = request.constraints.policy.or(policy);
        let is_particular =
            request.constraints.apart || request.constraints.lists.iter().any(List::names_ids);
        let mut allowances = Vec::new();
        if bounds != Bounds::None {
            allowances = cluster.allowances(&request.scope);
        }
        if bounds == Bounds::CapsAndGuarantees {
            let guarantees = cluster.guarantees(&request.scope).into_iter();
            allowances.extend(
                guarantees.filter(|it| request.asks.iter().any(|each| it.measures(&each.ask))),
            );
        }
        allowances.retain(|it| request.wants(it.meter().vendor));
        let asks = || request.asks.iter().map(|each| each.ask);
        let memory = asks().map(|ask| ask.memory.of(Mib(1))).max().unwrap_or_default();
        Self {
            least: (memory, asks().map(|ask| ask.compute).max().unwrap_or_default()),
            cluster,
            bid: cluster.outlook().bid(request),
            bids_for_nodes: policy.node.is_none() && !policy.links_first,
            search: Search::new(request, policy, allowances, cluster.outlook().recent_instances()),
            recent: if is_particular { Vec::new() } else { vec![None; 256] },
        }
    }

    /// Picks the cheapest node that `allowed` accepts, and its cards.
    pub fn best(&mut self, mut allowed: impl FnMut(&str) -> bool) -> Option<Placement> {
        self.best_of(|name| if allowed(name) { Access::Open } else { Access::Closed })
    }

    pub fn best_of<'n>(&mut self, mut access: impl FnMut(&str) -> Access<'n>) -> Option<Placement> {
        let cluster = self.cluster;
        for shortlist in [Outlook::sample, Outlook::all] {
            let Some(bid) = self.bid.as_mut().filter(|_| self.bids_for_nodes) else { break };
            let shortlist = shortlist(cluster.outlook(), bid);
            for class in cluster.outlook().by_cost(bid, &shortlist) {
                let mut members = class.range::<str, _>(..);
                while let Some(name) = members.next() {
                    match access(name) {
                        Access::Closed => {}
                        Access::ClosedThrough(last) => {
                            members = class.range::<str, _>((Excluded(last.max(name)), Unbounded));
                        }
                        Access::Open => {
                            if let Some(account) = cluster.node(name).filter(|it| self.fits(it)) {
                                return self.on(name, account);
                            }
                        }
                    }
                }
            }
        }
        // With another policy, and for what headroom does not weigh. Ties go to the first name.
        let mut best: Option<(Cost, &str, &NodeAccount)> = None;
        for (name, account) in cluster.nodes() {
            let Some(cost) = self.cost(account).filter(|_| account.has_inventory()) else {
                continue;
            };
            if best.is_none_or(|(least, ..)| cost < least) && access(name) == Access::Open {
                best = Some((cost, name, account));
            }
        }
        best.and_then(|(_, name, account)| self.on(name, account))
    }

    /// Picks the cards on one node.
    pub fn on(&mut self, name: &str, account: &NodeAccount) -> Option<Placement> {
        self.search.losses = self.bid.as_ref().map(|bid| Box::new(bid.card_losses(account)) as _);
        let found = self.search.run(account, Effort::Thorough);
        self.search.losses = None;
        // Other first choices can run into the limit on dead ends.
        found.or_else(|| self.search.run(account, Effort::Quick))?;
        Some(Placement { node: name.to_owned(), assignment: self.search.assignment(account) })
    }

    /// Those of `nodes` that have room, the cheapest first.
    pub fn rank<'b>(
        &mut self,
        nodes: impl Iterator<Item = (&'b str, &'b NodeAccount)>,
    ) -> Vec<&'b str> {
        let mut costs = Vec::new();
        for (name, account) in nodes {
            let Some(cost) = self.cost(account) else { continue };
            let bid = self.bid.as_mut().filter(|_| self.bids_for_nodes);
            let loss = bid.and_then(|bid| self.cluster.outlook().cost(bid, name, account));
            costs.push((loss.unwrap_or(f32::INFINITY), (cost, name)));
        }
        costs.sort_unstable_by(|one, other| one.0.total_cmp(&other.0).then(one.1.cmp(&other.1)));
        costs.into_iter().map(|(_, (_, name))| name).collect()
    }

    pub fn fits(&mut self, account: &NodeAccount) -> bool {
        self.cost(account).is_some()
    }

    /// Why the pod does not fit a node, given that it does not.
    pub fn explain(&mut self, account: Option<&NodeAccount>) -> Unfit {
        explain::unfit(&mut self.search, account.unwrap_or(&NodeAccount::default()))
    }

    fn cost(&mut self, account: &NodeAccount) -> Option<Cost> {
        if !account.may_have(self.least) {
            return None;
        }
        match self.recent.get_mut(usize::from(account.likeness().to_le_bytes()[0])) {
            Some(Some((likeness, cost))) if *likeness == account.likeness() => *cost,
            Some(memo) => {
                memo.insert((account.likeness(), self.search.run(account, Effort::Quick))).1
            }
            None => self.search.run(account, Effort::Quick),
        }
    }
}
