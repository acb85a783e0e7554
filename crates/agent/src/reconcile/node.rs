//! What the Node must be told. It is written only when something has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::node::{self, capacity};
use aliquot_labeller::labels::{is_of_vendor, neutral};
use aliquot_model::{Device, Health, Inventory, Mode, NodeReport, Problem, Record, Uid, Vendor};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::runtime::events::EventType;

use super::pace::{Clock, Pace};
use crate::discovery::hardware::Hardware;

/// Ample, so that only the scheduler ever refuses a pod. A true total could shrink with a lost
/// card, and a restarting kubelet would then evict pods from the good ones.
pub const AMPLE: &str = "1G";

/// `None` removes the entry.
pub type Changes = BTreeMap<String, Option<String>>;

/// With its reason and its note.
pub type Event = (EventType, &'static str, String);

/// In the order in which it is written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeUpdate {
    pub resources: Changes,
    pub labels: Changes,
    pub annotations: Changes,
    pub events: Vec<Event>,
}

/// What the Node must be told of the kubelet and its pods.
pub struct KubeletFacts {
    pub report: NodeReport,
    /// The resources whose capacity the kubelet writes itself.
    pub counted: BTreeSet<String>,
}

impl KubeletFacts {
    /// What the Node says already, and that it must get no pods.
    pub fn stuck(pod: Option<Uid>, node: &Node, cause: String) -> Self {
        let report = NodeReport {
            pod,
            stuck: Some(cause),
            ..node::report(&node.metadata).unwrap_or_default()
        };
        Self { report, counted: capacity(node).map(|it| it.0.to_owned()).collect() }
    }
}

#[derive(Default)]
pub struct Publication {
    pace: Pace,
    /// With the Node's version. It keeps a write from being repeated before the watch has shown it.
    sent: Option<(Option<String>, NodeUpdate)>,
    complaint: Option<Problem>,
}

impl Publication {
    pub(super) fn start(
        &mut self,
        dialects: &Dialects,
        node: &Node,
        hardware: &Hardware,
        facts: KubeletFacts,
        clock: &mut Clock,
    ) -> Option<NodeUpdate> {
        let wanted = (
            node.metadata.name.as_ref().map(|_| node.resource_version())?,
            update(dialects, node, hardware, facts),
        );
        let is_sent = self.sent.as_ref() == Some(&wanted);
        let mut update = if is_sent { NodeUpdate::default() } else { wanted.1.clone() };
        self.complaint.take_if(|it| Some(&*it) != hardware.complaint.as_ref());
        let complaint = hardware.complaint.iter().filter(|_| self.complaint.is_none());
        update
            .events
            .extend(complaint.map(|it| (EventType::Warning, "GPUSettingsRefused", it.to_string())));
        (update != NodeUpdate::default() && self.pace.start(Duration::ZERO, clock)).then(|| {
            (self.sent, self.complaint) = (Some(wanted), hardware.complaint.clone());
            update
        })
    }

    pub fn end(&mut self, has_succeeded: bool, now: Instant) {
        if !has_succeeded {
            (self.sent, self.complaint) = (None, None);
        }
        self.pace.end(has_succeeded, now);
    }
}

fn update(
    dialects: &Dialects,
    node: &Node,
    hardware: &Hardware,
    KubeletFacts { report, counted }: KubeletFacts,
) -> NodeUpdate {
    let (inventory, published) = (hardware.inventory(), node::inventory(&node.metadata));
    // While a driver is down its labels stay. They go in the same write as the vendor's last card.
    let is_kept_current = |vendor| {
        let has = |inventory: &Inventory| inventory.of(vendor).next().is_some();
        let has_left = published.as_ref().is_ok_and(has) && !has(&inventory);
        hardware.labelled.as_ref().is_some_and(|answered| answered.contains(&vendor) || has_left)
    };
    let owns = |key: &str| {
        neutral::owns(key)
            || Vendor::ALL.into_iter().any(|it| is_of_vendor(key, it) && is_kept_current(it))
    };
    let (mut labels, resources) = (
        hardware.labels.changes(node.labels(), owns),
        resources(dialects, node, &inventory, &counted),
    );
    let identity = Identity::missing_from(&node.metadata).filter(|_| !inventory.devices.is_empty());
    labels.extend(identity.map(|it| (it.label.to_owned(), Some(it.value))));
    let report = Some(report).filter(|_| !inventory.devices.is_empty());
    let is_reported = node::report(&node.metadata) == Ok(report.clone().unwrap_or_default());
    if labels.is_empty() && published.as_ref() == Ok(&inventory) && is_reported {
        return NodeUpdate { resources, ..NodeUpdate::default() };
    }
    // In one write: an inventory with no report would have adopted pods taken for new ones.
    let (devices, report) = report.map(|report| (inventory.encode(), report.encode())).unzip();
    let annotations = [(Inventory::NAME.into(), devices), (NodeReport::NAME.into(), report)].into();
    NodeUpdate {
        resources,
        labels,
        annotations,
        events: events(&published.unwrap_or_default(), &inventory),
    }
}

/// Lists the amounts, and clears what a plugin left at 0. `counted` are the kubelet's to write.
///
/// Volcano refuses a pod for a resource that the Node lacks. kube-scheduler ignores the amounts
/// when it places a pod, but not when it decides whether a changed Node is worth a retry.
fn resources(
    dialects: &Dialects,
    node: &Node,
    inventory: &Inventory,
    counted: &BTreeSet<String>,
) -> Changes {
    let spoken = Vendor::ALL.into_iter().filter(|vendor| inventory.of(*vendor).next().is_some());
    let amounts = spoken.flat_map(|vendor| dialects.amounts(vendor));
    let missing = amounts.filter(|name| !capacity(node).any(|it| it == (name, AMPLE)));
    let dead = capacity(node).filter(|(name, amount)| *amount == "0" && dialects.covers(name));
    let changes =
        dead.map(|(name, _)| (name, None)).chain(missing.map(|name| (name, Some(AMPLE.into()))));
    changes
        .filter(|(name, _)| !counted.contains(*name))
        .map(|(name, it)| (name.into(), it))
        .collect()
}

fn events(before: &Inventory, after: &Inventory) -> Vec<Event> {
    let name =
        |device: &Device| format!("{} card {} ({})", device.vendor, device.index.0, device.id);
    let has_changed = |device: &&Device| {
        device.health != *before.device(&device.id).map_or(&Health::Healthy, |was| &was.health)
    };
    let health = after.devices.iter().filter(has_changed).map(|device| match &device.health {
        Health::Healthy => {
            (EventType::Normal, "GPUAvailable", format!("{} takes pods again", name(device)))
        }
        Health::Unhealthy { reason, .. } => (
            EventType::Warning,
            "GPUUnavailable",
            format!("{} takes no pods: {reason}", name(device)),
        ),
    });
    // One that has drained for other partitions goes as planned.
    let is_lost = |it: &&Device| it.mode != Mode::Draining && after.device(&it.id).is_none();
    let removed = before.devices.iter().filter(is_lost);
    let removed = removed.map(|device| {
        (EventType::Warning, "GPURemoved", format!("{} is no longer on the node", name(device)))
    });
    let is_newly_taken = |device: &&Device| {
        !device.taken_by_others().is_zero()
            && before.device(&device.id).is_none_or(|was| was.taken_by_others().is_zero())
    };
    let taken = after.devices.iter().filter(is_newly_taken).map(|device| {
        let (card, Device { foreign, reserve, .. }) = (name(device), device);
        let note = format!(
            "processes that Aliquot did not place use {foreign} of {card}, which is above its reserve of {reserve} and is kept from pods"
        );
        (EventType::Warning, "GPUForeignUse", note)
    });
    health.chain(removed).chain(taken).collect()
}
