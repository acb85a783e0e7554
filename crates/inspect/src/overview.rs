//! Every card of a cluster, and every pod that waits for one.

use std::collections::HashSet;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::pod::{self, own_part};
use aliquot_cluster::pod_state::{PodRef, PodState};
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_cluster::view::{CardView, NodeView};
use aliquot_cluster::{claim, node};
use aliquot_model::{Mib, Uid, Vendor};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde::Serialize;

use crate::stranded::{self, Stranded};

/// Its JSON is a contract with users' programs.
#[derive(Debug, Default, Serialize)]
pub struct Overview {
    pub nodes: Vec<NodeView>,
    pub waiting: Vec<Waiting>,
    pub stranded: Vec<Stranded>,
}

#[derive(Debug, Serialize)]
pub struct Waiting {
    pub namespace: String,
    pub name: String,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub cards: usize,
    pub idle: usize,
    /// Those that are unhealthy or cordoned.
    pub out: usize,
    pub memory: Mib,
    pub booked: Mib,
    /// Of the cards whose agents have said.
    pub used: Option<Mib>,
    /// The memory of those cards.
    pub measured: Mib,
    pub free: Mib,
    pub largest_gap: Mib,
}

impl Totals {
    /// For the vendors that have any.
    pub fn by_vendor<'a>(
        cards: impl IntoIterator<Item = &'a CardView> + Clone,
    ) -> impl Iterator<Item = (Vendor, Self)> {
        let of = move |vendor| {
            (vendor, Self::of(cards.clone().into_iter().filter(|it| it.vendor == vendor)))
        };
        Vendor::ALL.into_iter().map(of).filter(|(_, all)| all.cards > 0)
    }

    pub fn of<'a>(cards: impl IntoIterator<Item = &'a CardView>) -> Self {
        let mut all = Self::default();
        for card in cards {
            all.cards += 1;
            all.idle += usize::from(card.is_idle());
            all.out += usize::from(card.fault.is_some() || card.cordoned);
            all.memory = all.memory.saturating_add(card.memory);
            all.booked = all.booked.saturating_add(card.booked.memory);
            all.used = all
                .used
                .into_iter()
                .chain(card.used.map(|it| it.memory))
                .reduce(Mib::saturating_add);
            all.measured = all.measured.saturating_add(card.used.map_or(Mib(0), |_| card.memory));
            all.free = all.free.saturating_add(card.free.memory);
            all.largest_gap = all.largest_gap.max(card.free.memory);
        }
        all
    }
}

impl Overview {
    pub fn new(snapshot: &Snapshot, dialects: &Dialects, statuses: &Statuses) -> Self {
        let (pods, claims) = (snapshot.pods_by_node(), snapshot.claims_by_node());
        let view = |node: &Node| {
            let name = node.name_any();
            let status = statuses.get(&name).and_then(|status| status.as_ref().ok());
            let pods = pods.get(&*name).into_iter().flatten().copied();
            let claims = claims.get(&*name).map_or(Vec::new(), |claims| {
                let inventory = node::inventory(&node.metadata).unwrap_or_default();
                claims
                    .iter()
                    .map(|it| {
                        (Uid(it.uid().unwrap_or_default().into()), claim::read(it, &inventory))
                    })
                    .collect()
            });
            let mut view = NodeView::new(dialects, node, pods, &claims, status);
            snapshot
                .blocked(node)
                .and_then(|blocked| blocked.against(&[]))
                .into_iter()
                .for_each(|it| view.close(it));
            view
        };
        let ours = snapshot.nodes.iter().filter(|node| node::has_inventory(&node.metadata));
        let nodes: Vec<_> = ours.clone().map(|node| view(node)).collect();
        let stranded = stranded::find(ours.map(|it| &**it).zip(&nodes), &pods);
        let names: HashSet<_> = nodes.iter().map(|node| node.name.as_str()).collect();
        let waiting = |it: &Pod| {
            let refusal =
                || pod::last_refusal(it).map_or("no scheduler has tried it yet", own_part);
            let reason = match pod::state(dialects, it) {
                PodState::Unbound(_) => refusal().to_owned(),
                _ if pod::node_name(it).is_none() && !snapshot.claims_of(it).is_empty() => {
                    refusal().to_owned()
                }
                PodState::Unassigned(unassigned)
                    if !unassigned.adoption.has_run() && names.contains(&*unassigned.node) =>
                {
                    format!("it is on {}, and has been given no cards", unassigned.node)
                }
                _ => return None,
            };
            let PodRef { namespace, name, .. } = pod::reference(it);
            Some(Waiting { namespace, name, reason })
        };
        let waiting = snapshot.pods.iter().filter_map(|it| waiting(it)).collect();
        Self { nodes, waiting, stranded }
    }
}
