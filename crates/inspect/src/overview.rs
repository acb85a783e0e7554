//! Every card of a cluster, and every pod that waits for one.

use std::sync::{Arc, Weak};

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::memo::Memo;
use aliquot_cluster::pod::{self, own_part};
use aliquot_cluster::pod_state::{PodRef, PodState};
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::view::{CardView, NodeView};
use aliquot_cluster::{claim, node};
use aliquot_model::{Mib, Uid, Vendor};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::stranded::{self, HostLoad, Stranded};

/// Its JSON is a contract with users' programs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    pub nodes: Vec<NodeView>,
    pub waiting: Vec<Waiting>,
    pub stranded: Vec<Stranded>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// All that is worked out from one node and its pods.
struct Digest {
    pods: Vec<Weak<Pod>>,
    /// Nothing tells of a change to one, so such a digest is not used again.
    has_claims: bool,
    view: NodeView,
    load: Option<HostLoad>,
    waiting: Vec<Waiting>,
}

impl Waiting {
    fn new(pod: &Pod, reason: &str) -> Self {
        let PodRef { namespace, name, .. } = pod::reference(pod);
        Self { namespace, name, reason: reason.to_owned() }
    }
}

impl Digest {
    fn new(
        dialects: &Dialects,
        node: &Node,
        pods: &[&Arc<Pod>],
        claims: &[&ResourceClaim],
    ) -> Self {
        let read = |it: &&ResourceClaim| {
            let inventory = node::inventory(&node.metadata).unwrap_or_default();
            (Uid(it.uid().unwrap_or_default().into()), claim::read(it, &inventory.devices))
        };
        let own = pods.iter().map(|it| Arc::as_ref(it));
        let view =
            NodeView::new(dialects, node, own.clone(), &Vec::from_iter(claims.iter().map(read)));
        let lacks_cards = |it: &&Pod| {
            pod::assignment(it).is_none()
                && matches!(pod::state(dialects, it), PodState::Unassigned(it) if !it.adoption.has_run())
        };
        let reason = format!("it is on {}, and has been given no cards", view.name);
        Self {
            pods: pods.iter().copied().map(Arc::downgrade).collect(),
            has_claims: !claims.is_empty(),
            load: HostLoad::of(node, &view, own.clone()),
            waiting: own.filter(lacks_cards).map(|it| Waiting::new(it, &reason)).collect(),
            view,
        }
    }

    fn is_of(&self, pods: &[&Arc<Pod>]) -> bool {
        !self.has_claims
            && self.pods.iter().map(Weak::as_ptr).eq(pods.iter().map(|it| Arc::as_ptr(it)))
    }
}

/// Spares the next overview the nodes on which nothing has changed.
#[derive(Default)]
pub struct Digests(Memo<Node, Option<Arc<Digest>>>);

impl Digests {
    /// It has only what `narrow` makes of each node, and no figures of use.
    pub fn overview(
        &mut self,
        snapshot: &Snapshot,
        dialects: &Dialects,
        narrow: impl Fn(&NodeView) -> Option<NodeView>,
    ) -> Overview {
        self.0.forget_the_gone();
        let (pods, claims) = (snapshot.pods_by_node(), snapshot.claims_by_node());
        let mut digests = Vec::new();
        for node in snapshot.nodes.iter().filter(|node| node::has_inventory(&node.metadata)) {
            let name = node.name_any();
            let (pods, claims) = (
                pods.get(&*name).map_or(&[][..], |it| it),
                claims.get(&*name).map_or(&[][..], |it| it),
            );
            let kept = self.0.get(node, |_| None);
            kept.take_if(|it| !it.is_of(pods) || !claims.is_empty());
            let digest =
                kept.get_or_insert_with(|| Digest::new(dialects, node, pods, claims).into());
            digests.push((digest.clone(), snapshot.blocked(node).and_then(|it| it.against(&[]))));
        }
        let mut nodes = Vec::new();
        for (digest, blocked) in &digests {
            let Some(mut view) = narrow(&digest.view) else { continue };
            blocked.iter().for_each(|it| view.close(it));
            nodes.push(view);
        }
        let open = digests
            .iter()
            .filter(|(_, blocked)| blocked.is_none())
            .filter_map(|(it, _)| Some((&it.view, it.load.as_ref()?)));
        let is_ours = |it: &&Arc<Pod>| {
            pod::node_name(it).is_none()
                && (matches!(pod::state(dialects, it), PodState::Unbound(_))
                    || !snapshot.claims_of(it).is_empty())
        };
        let unbound = snapshot.pods.iter().filter(is_ours);
        let requests = unbound.clone().filter_map(|it| match pod::state(dialects, it) {
            PodState::Unbound(pending) if !pending.request.is_empty() => Some(pending.request),
            _ => None,
        });
        let unbound = unbound.map(|it| {
            Waiting::new(
                it,
                pod::last_refusal(it).map_or("no scheduler has tried it yet", own_part),
            )
        });
        let waiting =
            unbound.chain(digests.iter().flat_map(|(it, _)| it.waiting.clone())).collect();
        Overview { nodes, waiting, stranded: stranded::find(&Vec::from_iter(open), requests) }
    }
}

impl Overview {
    /// With no figures of use.
    pub fn new(snapshot: &Snapshot, dialects: &Dialects) -> Self {
        Digests::default().overview(snapshot, dialects, |it| Some(it.clone()))
    }
}
