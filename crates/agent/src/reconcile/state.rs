//! All that the agent knows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::elastic::{MEMORY_LIMIT, RESIZE};
use aliquot_cluster::pod;
use aliquot_model::{Allocation, Claim, DeviceId, Finding, LiveUsage, Mib, Problem, Settings, Uid};
use aliquot_usage::Limits;
use k8s_openapi::api::core::v1::{Node, Pod};

use super::call::OpenCall;
use super::node::Publication;
use super::pace::Pace;
use super::retirement::Retirement;
use super::slices::Slices;
use crate::container::running::Cgroups;
use crate::container::token::Token;
use crate::container::usage::Held;
use crate::cutting::demand::Demand;
use crate::discovery::discoverer::Circumstances;
use crate::discovery::hardware::Hardware;
use crate::node_pods::NodePods;

/// What is read afresh before each pass.
#[derive(Default)]
pub struct Observed {
    pub node: Arc<Node>,
    /// `None` if there are none to apply.
    pub settings: Option<Result<Settings, Problem>>,
    pub node_pods: Arc<NodePods>,
    /// Why the kubelet's checkpoint cannot be read. `node_pods` then has an empty one.
    pub checkpoint_error: Option<String>,
    /// The tokens that have any file, those that have a spec, and the limits of those.
    pub tokens: BTreeSet<Token>,
    pub specs: BTreeSet<Token>,
    pub limits: BTreeMap<Token, Limits>,
    /// The containers that the kernel shows. They are needed only if [`State::has_departures`].
    pub running: Vec<(Option<Token>, Cgroups)>,
    /// By token and card. It is needed only if [`State::is_elastic`].
    pub held: BTreeMap<(Token, String), Held>,
    pub is_plugin_registered: bool,
    /// Whether the host has lost files that the last discovery found, as in a driver's upgrade.
    pub is_hardware_stale: bool,
}

/// What a look into the running containers has found.
#[derive(Default)]
pub struct Inspection {
    pub found: LiveUsage,
    /// For each that was given the limiter: whether one holds it that follows its limits as they change.
    pub has_live_limiter: BTreeMap<Token, bool>,
    /// The pods that give way, as they have been idle for as long as they allow.
    pub idle: BTreeSet<Uid>,
}

/// What has lately happened on the cards whose memory is lent.
#[derive(Default)]
pub struct Loans {
    /// By card: until when nobody may borrow more, and until when an owner waits for borrowers.
    pub frozen_until: BTreeMap<String, Instant>,
    pub lent_until: BTreeMap<String, Instant>,
    /// The borrowers that must go, and when their processes are ended if they have not.
    pub condemned: BTreeMap<Token, Instant>,
}

#[derive(Default)]
pub struct State {
    /// The agent's own.
    pub pod: Option<Uid>,
    pub observed: Observed,
    pub calls: Vec<OpenCall>,
    /// As it was last discovered.
    pub hardware: Hardware,
    /// The same, less the cards that must first be emptied for another mode.
    pub offered: Arc<Hardware>,
    pub slots_error: Option<String>,
    /// Whether a pod has changed since the containers were last inspected.
    pub has_pod_news: bool,
    pub publication: Publication,
    pub slices: Slices,
    pub clearing: Pace,
    pub(super) discovery: Pace,
    /// When the last discovery to end was begun.
    pub(super) discovered_at: Option<Instant>,
    /// The Node's version, the settings and the demand that the last one was begun with.
    pub(super) discovered_for: (Option<String>, Option<Result<Settings, Problem>>, Option<Demand>),
    /// `None` before the first pass.
    pub(super) demand: Option<Demand>,
    /// For the devices that drain for other partitions.
    pub(super) empty_since: BTreeMap<DeviceId, Instant>,
    pub(super) inspection: Pace,
    /// When every spec was last written again, in case its files were damaged.
    pub(super) mended: Option<Instant>,
    pub(super) retirement: Retirement,
    /// What the adopted pods hold, kept for those whose containers outlive them.
    pub(super) adopted: BTreeMap<Uid, Allocation>,
    /// The claims that the kubelet has asked for and not given up, prepared or not.
    pub(super) awaited: BTreeMap<Token, Claim>,
    pub(super) dra_finding: Option<Finding>,
    pub(super) loans: Loans,
    /// Since when each pod that is being resized has had the limits of this revision.
    pub(super) resized_at: BTreeMap<(Uid, u32), Instant>,
    pub(super) usage: LiveUsage,
    /// `None` before the first.
    pub(super) inspection_found: Option<Inspection>,
}

impl State {
    pub fn new(pod: Option<Uid>) -> Self {
        Self { pod, ..Self::default() }
    }

    pub fn circumstances(&self) -> Circumstances {
        let Observed { node, settings, node_pods, .. } = &self.observed;
        Circumstances {
            pause: aliquot_cluster::node::operator_pause(&node.metadata),
            settings: settings.clone().unwrap_or(Ok(Settings::closed())),
            node_pods: node_pods.clone(),
            demand: self.demand.clone(),
        }
    }

    pub fn discovered(
        &mut self,
        (hardware, usage): (Hardware, LiveUsage),
        began: Instant,
        now: Instant,
    ) {
        self.mended.take_if(|_| hardware != self.hardware);
        (self.hardware, self.usage, self.discovered_at) = (hardware, usage, Some(began));
        self.discovery.end(true, now);
    }

    pub fn inspected(&mut self, found: Inspection, now: Instant) {
        self.inspection_found = Some(found);
        self.inspection.end(true, now);
    }

    pub fn live_usage(&self) -> LiveUsage {
        let (usage, mut all) = (
            self.usage.clone(),
            self.inspection_found.as_ref().map(|it| it.found.clone()).unwrap_or_default(),
        );
        let of_dra = self
            .dra_finding
            .clone()
            .into_iter()
            .chain(self.slices.finding(&self.offered.inventory()));
        all.findings.extend(usage.findings.into_iter().chain(of_dra));
        LiveUsage { cards: usage.cards, idle: usage.idle, ..all }
    }

    /// Whether any pod is being resized, or may borrow memory.
    pub fn is_elastic(&self) -> bool {
        let Observed { node_pods, limits, .. } = &self.observed;
        let asks = |pod: &Arc<Pod>| {
            let mut annotations = pod.metadata.annotations.iter().flatten();
            annotations.any(|(key, _)| [RESIZE, MEMORY_LIMIT].contains(&key.as_str()))
                || pod::assignment(pod).is_some_and(|it| it.is_ok_and(|it| it.is_being_resized()))
        };
        node_pods.pods.values().any(asks)
            || limits.values().flat_map(|it| &it.cards).any(|it| it.burst_mib.is_some())
    }

    /// Whether the container is known to follow its limits as they change, or known not to.
    pub(super) fn has_live_limiter(&self, token: &Token) -> Option<bool> {
        self.inspection_found.as_ref()?.has_live_limiter.get(token).copied()
    }

    /// What a container has of a card, by its limiter or by the driver, whichever says more.
    pub(super) fn used(&self, token: &Token, card: &str) -> Option<Mib> {
        let entry = self.observed.node_pods.checkpoint.own.iter().find(|it| it.token == *token);
        let by_driver = entry.and_then(|it| {
            self.usage.cards.get(&DeviceId(card.to_owned()))?.pods.get(&it.pod)?.get(&it.container)
        });
        let own = self.observed.held.get(&(token.clone(), card.to_owned()))?;
        Some(own.used.max(by_driver.map(|it| it.memory).unwrap_or_default()))
    }

    /// The tokens that have files, and belong to no pod or claim any more.
    pub(super) fn orphans(&self) -> impl Iterator<Item = &Token> {
        let Observed { node_pods, tokens, .. } = &self.observed;
        let of_claims = node_pods.claims.iter().map(|(token, _)| token);
        let owned: BTreeSet<_> = node_pods.own().map(|it| &it.token).chain(of_claims).collect();
        tokens.iter().filter(move |token| !owned.contains(token))
    }

    /// Whether a pod has gone whose containers may still run.
    pub fn has_departures(&self) -> bool {
        let pods = &self.observed.node_pods.pods;
        let with_instances = self.hardware.cut.instances.iter().map(|(cut, _)| &cut.pod);
        self.orphans().next().is_some()
            || self.adopted.keys().chain(with_instances).any(|uid| !pods.contains_key(uid))
    }
}
