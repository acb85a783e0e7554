//! What the doctor asks beyond a snapshot. None of it changes anything.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::names::SETTINGS_KEY;
use aliquot_cluster::object::namespace;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_cluster::{node, pod};
use aliquot_model::Settings;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration as Webhook;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Service};
use kube::api::{ListParams, PostParams, Request};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::live::client::plain;
use crate::live::{self, Mirror};

const PATIENCE: Duration = Duration::from_secs(60);

/// What became of a GPU pod that was made as a dry run.
pub(super) enum Trial {
    Routed { scheduler: String, runtime_class: Option<String> },
    WebhookFailed(String),
    Refused(String),
}

pub struct Evidence {
    pub(super) kubernetes: Result<String, String>,
    pub(super) webhooks: Result<Vec<Webhook>, String>,
    /// The names of the peers' webhooks whose Service is gone.
    pub(super) orphans: Vec<String>,
    pub(super) trial: Trial,
    /// That of the trial.
    pub(super) namespace: String,
    /// By node, each kubelet's configuration.
    pub(super) kubelets: BTreeMap<String, Result<String, String>>,
    pub(super) statuses: Statuses,
    /// `None` with no agent, or if they cannot be parsed, which each agent reports.
    pub(super) settings: Result<Option<Settings>, String>,
    /// Whether Cluster Autoscaler has written its status. On a cloud, that may be all that shows.
    pub(super) has_autoscaler_status: bool,
}

impl Evidence {
    pub async fn gather(mirror: &Mirror, snapshot: &Snapshot, rules: &Rules) -> Self {
        let client = &mirror.client;
        let with_gpus = snapshot.nodes.iter().filter(|node| {
            node::has_inventory(&node.metadata) || offered(&rules.dialects, node).is_some()
        });
        let configz = |name| (String::clone(&name), format!("/api/v1/nodes/{name}/proxy/configz"));
        let (webhooks, all) = (Api::<Webhook>::all(client.clone()), ListParams::default());
        let (version, webhooks, trial, kubelets, statuses, settings) = tokio::join!(
            client.apiserver_version(),
            webhooks.list(&all),
            trial(client, rules),
            live::ask_each(
                client,
                with_gpus.map(|node| configz(node.name_any())).collect(),
                None,
                PATIENCE
            ),
            live::statuses(mirror, snapshot, |_| true, PATIENCE),
            settings(client, snapshot),
        );
        let webhooks = webhooks.map(|list| list.items).map_err(|error| plain(&error));
        let mut orphans = Vec::new();
        for webhook in webhooks.iter().flatten().filter(|it| is_a_peers(it)) {
            let mut services = webhook
                .webhooks
                .iter()
                .flatten()
                .filter_map(|it| it.client_config.service.as_ref());
            let Some(service) = services.next() else { continue };
            let services = Api::<Service>::namespaced(client.clone(), &service.namespace);
            if matches!(services.get_metadata_opt(&service.name).await, Ok(None)) {
                orphans.push(webhook.name_any());
            }
        }
        let kubernetes = version.map(|it| it.git_version).map_err(|error| plain(&error));
        let namespace = client.default_namespace().to_owned();
        let system = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
        let has_autoscaler_status = system.get_metadata("cluster-autoscaler-status").await.is_ok();
        Self {
            kubernetes,
            webhooks,
            orphans,
            trial,
            namespace,
            kubelets,
            statuses,
            settings,
            has_autoscaler_status,
        }
    }

    /// Whether NVIDIA pods get the chart's RuntimeClass, as far as the trial shows.
    pub(super) fn gives_runtime_class(&self, rules: &Rules) -> bool {
        let is_withheld = matches!(&self.trial, Trial::Routed { scheduler, runtime_class: None }
            if rules.config.profiles.contains(scheduler));
        rules.config.runtime_class_name.is_some() && !is_withheld
    }

    pub(super) fn own_webhook(&self) -> Option<&Webhook> {
        let is_ours =
            |it: &&Webhook| it.webhooks.iter().flatten().any(|it| it.name == "pods.aliquot.dev");
        self.webhooks.iter().flatten().find(is_ours)
    }
}

async fn settings(client: &Client, snapshot: &Snapshot) -> Result<Option<Settings>, String> {
    let Some(agent) = snapshot.component("agent").next() else { return Ok(None) };
    let maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace(&agent.metadata));
    let map = maps.get_opt(pod::release(agent)).await.map_err(|error| plain(&error))?;
    Ok(map.and_then(|it| serde_saphyr::from_str(it.data?.get(SETTINGS_KEY)?).ok()))
}

async fn trial(client: &Client, rules: &Rules) -> Trial {
    let count = rules.dialects.counts().next().unwrap_or_default();
    // It passes the strictest Pod Security level.
    let confined = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "aliquot-doctor-"}, "spec": {"containers": [
        {"name": "main", "image": "none", "resources": {"limits": {count: 1}}, "securityContext": confined}]}});
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", client.default_namespace()));
    let create = async {
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        client
            .request::<Pod>(
                pods.create(&dry_run, pod.to_string().into()).map_err(kube::Error::BuildRequest)?,
            )
            .await
    };
    match create.await.map_err(|error| plain(&error)) {
        Ok(pod) => {
            let spec = pod.spec.unwrap_or_default();
            let scheduler = spec.scheduler_name.unwrap_or_default();
            Trial::Routed { scheduler, runtime_class: spec.runtime_class_name }
        }
        Err(cause) if cause.contains("failed calling webhook \"pods.aliquot.dev\"") => {
            Trial::WebhookFailed(cause)
        }
        Err(cause) => Trial::Refused(cause),
    }
}

pub(super) fn is_a_peers(webhook: &Webhook) -> bool {
    webhook.webhooks.iter().flatten().any(|it| it.name.ends_with(".hami.io"))
}

/// A GPU resource that the Node has some of.
pub(super) fn offered<'a>(dialects: &Dialects, node: &'a Node) -> Option<&'a str> {
    let mut listed = node.status.as_ref()?.allocatable.as_ref()?.iter();
    listed
        .find(|(name, amount)| dialects.is_count(name) && amount.0 != "0")
        .map(|(name, _)| &**name)
}
