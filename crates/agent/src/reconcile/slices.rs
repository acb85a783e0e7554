//! What the node's ResourceSlices must list.
//!
//! Only kube-scheduler reads them, for the claims that Aliquot leaves to it. It sees what claims
//! hold and nothing else, so a card that has any other holder is left out.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::node;
use aliquot_cluster::slice::{self, device_name};
use aliquot_model::{Check, Device, DeviceId, Finding, HolderKind, Inventory, Mode, NodeAccount};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1 as resource;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::ResourceExt;

use super::pace::{Clock, Pace, RETRY};
use crate::node_pods::NodePods;

/// So that a new agent does not take the slices away for the moment that it is unregistered.
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(10);

/// The devices of each slice.
pub type SliceDevices = Vec<Vec<resource::Device>>;

/// The annotation with the digest of what was sent. The API server rewrites quantities and drops
/// fields, so by the devices alone a new agent could not tell that the slices are current.
pub const DIGEST: &str = "aliquot.dev/devices-digest";

pub fn digest(sent: &SliceDevices) -> String {
    let mut hasher = DefaultHasher::new();
    serde_json::to_vec(sent).ok().hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

type Versions = BTreeSet<Option<String>>;

fn versions(slices: &[Arc<ResourceSlice>]) -> Versions {
    slices.iter().map(|it| it.resource_version()).collect()
}

#[derive(Default)]
pub struct Slices {
    serving_since: Option<Instant>,
    pub lacks_api: bool,
    /// `None` until the cluster is known to have the API.
    pub needs_placeholders: Option<bool>,
    /// Why the kubelet could not prepare a claim.
    pub no_plugin: Option<String>,
    /// `None` until the watch has listed them. A starting kubelet deletes its node's.
    pub watched: Option<Vec<Arc<ResourceSlice>>>,
    lacks_sharing: bool,
    /// The names of the devices that they may list. `None` until they have been written.
    listed: Option<BTreeSet<String>>,
    /// What was last written, and the versions that came of it.
    written: Option<(SliceDevices, Versions)>,
    pace: Pace,
}

impl Slices {
    /// Once the node has cards. After that it goes on, because the kubelet cannot end a pod until
    /// its claims are unprepared.
    pub(super) fn begin_serving(
        &mut self,
        node: &Node,
        node_pods: &NodePods,
        now: Instant,
    ) -> bool {
        let is_needed = || {
            node::has_inventory(&node.metadata)
                || !node_pods.claims.is_empty()
                || !node_pods.damaged_claims.is_empty()
        };
        let begins = self.serving_since.is_none() && is_needed();
        if begins {
            self.serving_since = Some(now);
            self.no_plugin = Some("the kubelet has not registered the DRA driver".to_owned());
        }
        begins
    }

    /// Until a new agent has had the time to register, what the Node says stands.
    pub(super) fn is_served(&self, node: &Node, clock: &mut Clock) -> bool {
        let said = || node::report(&node.metadata).is_ok_and(|it| it.serves_claims);
        match self.serving_since {
            Some(_) if self.no_plugin.is_none() => true,
            Some(since) => said() && !clock.has_reached(since + REGISTRATION_PATIENCE),
            None => said(),
        }
    }

    /// The devices that kube-scheduler may give to a claim at any moment.
    pub(super) fn offered(&self, node: &Node) -> BTreeSet<DeviceId> {
        let is_offered = |device: &Device| match &self.listed {
            Some(listed) => listed.contains(&device_name(&device.id)),
            None => device.mode == Mode::Draining && !self.lacks_api,
        };
        node::inventory(&node.metadata)
            .unwrap_or_default()
            .devices
            .into_iter()
            .filter(is_offered)
            .map(|it| it.id)
            .collect()
    }

    pub(super) fn start(
        &mut self,
        node: &Node,
        account: &NodeAccount,
        clock: &mut Clock,
    ) -> Option<SliceDevices> {
        let (since, needs_placeholders) = self.serving_since.zip(self.needs_placeholders)?;
        let watched = self.watched.clone()?;
        if self.no_plugin.is_some() && !clock.has_reached(since + REGISTRATION_PATIENCE) {
            return None;
        }
        let is_served = self.no_plugin.is_none()
            && node::report(&node.metadata).is_ok_and(|it| it.serves_claims)
            && account.unaccounted().is_none();
        let mut inventory =
            node::offer(&node.metadata).ok().filter(|_| is_served).unwrap_or_default();
        inventory.devices.retain(|Device { id, .. }| {
            account.load(id).cuts == 0
                && account.holders().all(|(_, it)| it.kind == HolderKind::Claim || !it.is_on(id))
        });
        let slices = |can_share| {
            slice::divide(&slice::devices(&inventory, can_share), can_share && needs_placeholders)
        };
        if self.listed.is_none() {
            let is_left_by_the_last_agent = |sent: &SliceDevices| {
                let digest = digest(sent);
                sent.len() == watched.len()
                    && watched.iter().all(|it| it.annotations().get(DIGEST) == Some(&digest))
            };
            if let Some(sent) =
                [true, false].map(slices).into_iter().find(is_left_by_the_last_agent)
            {
                self.note_stored(sent, &watched);
            }
        }
        let wanted = slices(!self.lacks_sharing);
        let is_current = self
            .written
            .as_ref()
            .is_some_and(|(sent, stored)| (sent, stored) == (&wanted, &versions(&watched)));
        // The watch may only be behind our own write, so the same slices are not sent again at once.
        let is_repeat = self.written.as_ref().is_some_and(|(sent, _)| *sent == wanted);
        (!is_current && self.pace.start(if is_repeat { RETRY } else { Duration::ZERO }, clock))
            .then(|| {
                // A write that fails may have been made all the same.
                self.listed
                    .iter_mut()
                    .for_each(|all| all.extend(wanted.iter().flatten().map(|it| it.name.clone())));
                self.written = None;
                wanted
            })
    }

    /// `stored` is what the API server made of `sent`, unless the write failed.
    pub fn end(&mut self, sent: SliceDevices, stored: Option<Vec<ResourceSlice>>, now: Instant) {
        self.pace.end(stored.is_some(), now);
        if let Some(stored) = stored {
            self.note_stored(sent, &Vec::from_iter(stored.into_iter().map(Arc::new)));
        }
    }

    fn note_stored(&mut self, sent: SliceDevices, stored: &[Arc<ResourceSlice>]) {
        // With the feature gate off, the API server drops the field in silence.
        let is_shared = |it: &resource::Device| it.allow_multiple_allocations.is_some();
        if sent.iter().flatten().any(is_shared) {
            self.lacks_sharing =
                !stored.iter().flat_map(|it| it.spec.devices.iter().flatten()).any(is_shared);
        }
        self.listed = Some(sent.iter().flatten().map(|it| it.name.clone()).collect());
        self.written = Some((sent, versions(stored)));
    }

    pub fn finding(&self, inventory: &Inventory) -> Option<Finding> {
        let most_claims =
            inventory.devices.iter().map(|it| it.claims).max().filter(|it| *it > 0)?;
        let otherwise = "or give the cards another mode";
        if self.lacks_api {
            let cause = "cards are in dra mode, and the cluster does not serve resource.k8s.io/v1";
            return Some(
                Check::Dra.problem(cause, format!("use Kubernetes 1.34 or later, {otherwise}")),
            );
        }
        if let Some(cause) = &self.no_plugin {
            let remedy = format!("use a kubelet of 1.34 or later, {otherwise}");
            return Some(Check::Dra.problem(cause, remedy));
        }
        (self.lacks_sharing && most_claims > 1).then(|| {
            Check::Dra.warning(
                "the cluster has no consumable capacity, so each claim takes a whole card",
                "turn on the feature gate DRAConsumableCapacity in the API server, kube-scheduler and the kubelets, in that order",
            )
        })
    }
}
