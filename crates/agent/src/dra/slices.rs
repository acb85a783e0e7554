//! Keeps the node's ResourceSlices true to the inventory that its Node shows.
//!
//! They follow the Node, and not the survey, so a card has left the slots before a slice has it.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_cluster::node;
use aliquot_cluster::slice::{self, DRIVER, device_name};
use aliquot_core::finding::{Check, Finding};
use aliquot_core::inventory::{Device, DeviceId, Inventory, Mode};
use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{
    self as resource, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::runtime::reflector;
use kube::{Api, Resource, ResourceExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::{Agent, mirror};

/// kube-scheduler 1.34 needs placeholders, and may be one release behind the API server.
const RELEASES_WITH_PLACEHOLDERS: [&str; 2] = ["v1.34.", "v1.35."];
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(10);
const API_POLL: Duration = Duration::from_secs(60);

/// What is known of the slices, and of what the cluster made of them.
#[derive(Debug, Default)]
pub struct Published {
    /// The names of the devices that they may list. `None` until they have been read.
    listed: Option<BTreeSet<String>>,
    lacks_api: bool,
    lacks_sharing: bool,
    /// Why the kubelet could not prepare a claim.
    pub(super) no_plugin: Option<String>,
}

impl Published {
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
            let remedy = format!(
                "use a kubelet of 1.34 or later with its root in /var/lib/kubelet, {otherwise}"
            );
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

/// The devices that kube-scheduler may give to a claim at any moment.
pub fn offered(agent: &Agent) -> BTreeSet<DeviceId> {
    let inventory = agent.node().and_then(|it| node::inventory(&it.metadata).ok());
    let published = agent.slices.borrow();
    let is_offered = |device: &Device| match &published.listed {
        _ if device.mode == Mode::Dra => true,
        Some(listed) => listed.contains(&device_name(&device.id)),
        None => device.mode == Mode::Draining,
    };
    inventory.unwrap_or_default().devices.into_iter().filter(is_offered).map(|it| it.id).collect()
}

/// The devices of each slice.
type Slices = Vec<Vec<resource::Device>>;

/// What was last sent, and the versions of the slices that came of it.
type Written = (Slices, BTreeSet<Option<String>>);

pub async fn keep(agent: &Agent) -> anyhow::Result<()> {
    let api = Api::<ResourceSlice>::all(agent.client.clone());
    let fields = format!("spec.nodeName={},spec.driver={DRIVER}", agent.config.node_name);
    let own = ListParams::default().fields(&fields);
    while matches!(api.list(&own).await, Err(kube::Error::Api(status)) if status.is_not_found()) {
        agent.slices.send_modify(|it| (it.listed, it.lacks_api) = (Some(BTreeSet::new()), true));
        sleep(API_POLL).await;
    }
    agent.slices.send_modify(|it| it.lacks_api = false);
    // They do no harm, so an unknown release gets them.
    let needs_placeholders = agent.client.apiserver_version().await.map_or(true, |server| {
        RELEASES_WITH_PLACEHOLDERS.iter().any(|it| server.git_version.starts_with(it))
    });
    // So that a new agent does not take the slices away for the moment that it is unregistered.
    let mut state = agent.slices.subscribe();
    let _ = timeout(REGISTRATION_PATIENCE, state.wait_for(|it| it.no_plugin.is_none())).await;

    // A starting kubelet deletes its node's slices.
    let ((watched, writer), changed) = (reflector::store(), Notify::new());
    let follow = async {
        let (mut surveys, mut written) = (agent.survey.subscribe(), None::<Written>);
        loop {
            let node = agent.node().unwrap_or_default();
            let wanted = wanted(agent, &node, needs_placeholders);
            let is_current = |slices: &mut dyn Iterator<Item = &ResourceSlice>| {
                let versions = slices.map(ResourceExt::resource_version).collect();
                written.as_ref().is_some_and(|it| (&it.0, &it.1) == (&wanted, &versions))
            };
            // The watch may only be behind our own write.
            if !is_current(&mut watched.state().iter().map(AsRef::as_ref)) {
                let outcome = match api.list(&own).await {
                    Ok(present) if is_current(&mut present.iter()) => Ok(None),
                    Ok(present) => write(agent, &api, &node, present.items, wanted).await.map(Some),
                    Err(error) => Err(error),
                };
                match outcome.context("publishing the ResourceSlices") {
                    Ok(news) => written = news.or(written),
                    Err(error) => tracing::warn!("{error:#}; trying again"),
                }
            }
            tokio::select! {
                () = changed.notified() => {}
                survey = surveys.changed() => survey?,
            }
        }
    };
    tokio::select! {
        ended = mirror(api.clone(), fields.clone(), writer, &changed) => ended,
        ended = follow => ended,
    }
}

fn wanted(agent: &Agent, node: &Node, needs_placeholders: bool) -> Slices {
    let published = agent.slices.borrow();
    let inventory = node::offer(&node.metadata).ok().filter(|_| published.no_plugin.is_none());
    let can_share = !published.lacks_sharing;
    let devices = slice::devices(&inventory.unwrap_or_default(), can_share);
    slice::divide(&devices, can_share && needs_placeholders)
}

async fn write(
    agent: &Agent,
    api: &Api<ResourceSlice>,
    node: &Node,
    present: Vec<ResourceSlice>,
    wanted: Slices,
) -> kube::Result<Written> {
    let devices = wanted.concat();
    let listed = |slices: &[ResourceSlice]| -> Vec<resource::Device> {
        slices.iter().flat_map(|it| it.spec.devices.clone().unwrap_or_default()).collect()
    };
    let names = |all: &[resource::Device]| Some(all.iter().map(|it| it.name.clone()).collect());
    // A write that fails may have been made all the same.
    agent.slices.send_modify(|it| it.listed = names(&[listed(&present), devices.clone()].concat()));

    let pool = ResourcePool {
        name: node.name_any(),
        generation: present.iter().map(|it| it.spec.pool.generation + 1).max().unwrap_or(1),
        resource_slice_count: wanted.len().try_into().unwrap_or(1),
    };
    let (mut present, mut stored, post) = (present.into_iter(), Vec::new(), PostParams::default());
    for devices in &wanted {
        let spec = ResourceSliceSpec {
            driver: DRIVER.to_owned(),
            node_name: Some(node.name_any()),
            pool: pool.clone(),
            devices: Some(devices.clone()),
            ..ResourceSliceSpec::default()
        };
        stored.push(match present.next() {
            Some(old) => {
                api.replace(&old.name_any(), &post, &ResourceSlice { spec, ..old }).await?
            }
            None => {
                let metadata = ObjectMeta {
                    generate_name: Some(format!("{}-aliquot-", node.name_any())),
                    owner_references: node.owner_ref(&()).map(|owner| vec![owner]),
                    ..ObjectMeta::default()
                };
                api.create(&post, &ResourceSlice { metadata, spec }).await?
            }
        });
    }
    for extra in present {
        api.delete(&extra.name_any(), &DeleteParams::default()).await?;
    }

    // With the feature gate off, the API server drops the field in silence.
    let is_shared =
        |all: &[resource::Device]| all.iter().any(|it| it.allow_multiple_allocations.is_some());
    agent.slices.send_modify(|it| {
        it.listed = names(&devices);
        if is_shared(&devices) {
            it.lacks_sharing = !is_shared(&listed(&stored));
        }
    });
    agent.survey_due.notify_one();
    tracing::info!(devices = devices.len(), "published the ResourceSlices");
    Ok((wanted, stored.iter().map(ResourceExt::resource_version).collect()))
}
