//! The versions, the scheduler, the webhook and the autoscaler.

use std::collections::BTreeSet;

use aliquot_cluster::autoscaling::identity::NODE_POOL;
use aliquot_cluster::object::abridged;
use aliquot_cluster::{node, pod};
use aliquot_model::Check;
use aliquot_model::config::settings::KnownNode;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::evidence::Trial;
use super::notes::{Case, Notes};

/// The chart's own `kubeVersion`.
const OLDEST_MINOR: u32 = 31;

/// Of `v1.34.3+k3s1`, or of an image with such a tag.
fn minor(version: &str) -> Option<u32> {
    version.rsplit_once("v1.")?.1.split('.').next()?.parse().ok()
}

fn image(pod: &Pod, container: usize) -> Option<&str> {
    pod.spec.as_ref()?.containers.get(container)?.image.as_deref()
}

/// Why a pod of ours is not ready, as far as its status tells.
pub(super) fn ailment(pod: &Pod) -> String {
    let waiting =
        pod::statuses(pod).find_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    waiting.or(pod::last_refusal(pod)).unwrap_or("it is starting or stopping").to_owned()
}

pub(super) fn check(case: &Case, notes: &mut Notes) {
    versions(case, notes);
    if !case.is_installed {
        abandoned(case, notes);
        let advice = "Aliquot is not installed; run `aliquot doctor --host` on one";
        return notes.skip("the nodes' drivers and runtimes", None, advice);
    }
    let replicas: Vec<_> = case.snapshot.component("scheduler").collect();
    if !replicas.iter().any(|it| pod::is_ready(it)) {
        let why = replicas.first().map_or("it has no pod".to_owned(), |it| ailment(it));
        notes.add(Check::Scheduler.problem(
            format!("no replica of the scheduler is ready: {why}"),
            "see `kubectl describe pods -A -l app.kubernetes.io/name=aliquot,app.kubernetes.io/component=scheduler`",
        ));
    }
    if let Some(it) = case
        .snapshot
        .component("inspector")
        .last()
        .filter(|_| !case.snapshot.component("inspector").any(pod::is_ready))
    {
        let cause =
            format!("the inspector is not ready, so tenants' commands fail: {}", ailment(it));
        notes.add(Check::Scheduler.warning(cause, "see its pod's events and log"));
    }
    webhook(case, notes);
    idle_rules(case, notes);
    autoscaler(case, notes);
}

fn autoscaler(Case { snapshot, rules, evidence, .. }: &Case, notes: &mut Notes) {
    let runs = |name: &str| {
        let mut images = snapshot.pods.iter().filter_map(|it| image(it, 0));
        images.any(|image| image.split(['/', ':', '@']).any(|part| part == name))
    };
    let has_karpenters_node = snapshot.nodes.iter().any(|it| it.labels().contains_key(NODE_POOL));
    let found = [
        ("Cluster Autoscaler", evidence.has_autoscaler_status || runs("cluster-autoscaler")),
        ("Karpenter", has_karpenters_node || runs("karpenter")),
    ];
    for (name, _) in found.iter().filter(|(_, runs)| *runs && rules.pools.is_empty()) {
        notes.add(Check::Autoscaler.warning(
            format!("{name} runs, and adds no node for a share that waits"),
            "list its GPU pools in the chart's autoscaling.pools, as docs/autoscaling.md shows",
        ));
    }
}

/// The pods that were routed to an Aliquot that has since been removed.
fn abandoned(Case { snapshot, rules, .. }: &Case, notes: &mut Notes) {
    let waits = |it: &&Pod| {
        let scheduler = it.spec.as_ref().and_then(|spec| spec.scheduler_name.as_ref());
        let is_unplaced = pod::node_name(it).is_none()
            && scheduler.is_some_and(|it| rules.config.profiles.contains(it));
        is_unplaced || pod::assignment(it).is_some() && pod::is_pending(it)
    };
    let waiting = snapshot.pods.iter().map(|it| &**it).filter(waits).map(pod::reference);
    let names: Vec<_> = waiting.map(|it| format!("{}/{}", it.namespace, it.name)).collect();
    if !names.is_empty() {
        notes.add(Check::Scheduler.problem(
            format!("Aliquot is not installed, and pods wait for it: {}", abridged(&names, 3)),
            "install it again, or delete the pods, so that their controllers make new ones",
        ));
    }
}

fn idle_rules(Case { snapshot, evidence, .. }: &Case, notes: &mut Notes) {
    let known = snapshot.nodes.iter().map(|it| KnownNode {
        name: it.metadata.name.as_deref().unwrap_or_default(),
        labels: it.labels(),
        devices: node::inventory(&it.metadata).unwrap_or_default().devices,
    });
    match &evidence.settings {
        Ok(settings) => {
            let nodes: Vec<_> = known.collect();
            for cause in settings.iter().flat_map(|it| it.idle_rules(&nodes)) {
                notes.add(Check::Settings.warning(
                    cause,
                    "unless the node is yet to come, correct the chart's `gpus` values",
                ));
            }
        }
        Err(cause) => notes.skip("the `gpus` values", None, cause),
    }
}

fn versions(Case { snapshot, evidence, .. }: &Case, notes: &mut Notes) {
    let ours = ["scheduler", "webhook", "agent", "plugin"];
    let ours = ours.into_iter().flat_map(|it| snapshot.component(it));
    let images = Vec::from_iter(ours.filter_map(|it| image(it, 0)).collect::<BTreeSet<_>>());
    if images.len() > 1 {
        let cause = format!("Aliquot's pods run different images: {}", abridged(&images, 3));
        notes.add(
            Check::Version.warning(cause, "let the rollout finish, or run `helm upgrade` again"),
        );
    }
    match &evidence.kubernetes {
        Ok(version) => {
            let schedulers = snapshot.component("scheduler").filter_map(|it| image(it, 1));
            skew(version, schedulers).into_iter().for_each(|finding| notes.add(finding));
        }
        Err(cause) => notes.skip("the version of Kubernetes", None, cause),
    }
}

/// kube-scheduler may be one minor version behind the API server, and none ahead.
fn skew<'a>(
    kubernetes: &str,
    mut schedulers: impl Iterator<Item = &'a str>,
) -> Option<aliquot_model::Finding> {
    let own = minor(kubernetes)?;
    if own < OLDEST_MINOR {
        let remedy = format!("upgrade it to 1.{OLDEST_MINOR} or later");
        return Some(Check::Version.problem(format!("Kubernetes is {kubernetes}"), remedy));
    }
    let image = schedulers.find(|it| minor(it).is_some_and(|it| !(own - 1..=own).contains(&it)))?;
    Some(Check::Version.warning(
        format!("Kubernetes is {kubernetes}, and the scheduler runs {image}"),
        "run `helm upgrade`, with scheduler.kubeSchedulerImage.tag empty",
    ))
}

fn webhook(Case { rules, evidence, .. }: &Case, notes: &mut Notes) {
    if evidence.webhooks.is_ok() && evidence.own_webhook().is_none() {
        let cause = "Aliquot's MutatingWebhookConfiguration is missing, so no GPU pod reaches its scheduler";
        return notes.add(Check::Webhook.problem(cause, "run `helm upgrade` to put it back"));
    }
    match &evidence.trial {
        Trial::Routed { scheduler, .. } if rules.config.profiles.contains(scheduler) => {}
        Trial::Routed { scheduler: name, .. } => notes.add(Check::Webhook.warning(
            format!("a GPU pod in the namespace {} goes to {name}", evidence.namespace),
            "if that is not meant, check the namespace's labels and webhook.namespaceSelector",
        )),
        Trial::WebhookFailed(cause) => notes.add(Check::Webhook.problem(
            format!("no GPU pod can be created: {cause}"),
            "check that the scheduler is ready, and that the API server can reach its pods on port 8443; if it can reach only the nodes, set webhook.hostNetwork",
        )),
        Trial::Refused(cause) => notes.skip("the webhook, by a dry run", None, cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kubernetes_and_a_kube_scheduler_out_of_step_are_named() {
        let cases = [
            ("v1.30.9", "", Some("Kubernetes is v1.30.9")),
            ("v1.34.3+k3s1", "kube-scheduler:v1.34.3", None),
            ("v1.34.1-eks-113cf36", "kube-scheduler:v1.33.5", None),
            ("v1.35.0", "kube-scheduler:v1.33.5", Some("runs kube-scheduler:v1.33.5")),
            ("v1.33.0", "kube-scheduler:v1.34.3", Some("runs kube-scheduler:v1.34.3")),
        ];
        for (kubernetes, image, end) in cases {
            let cause = skew(kubernetes, [image].into_iter()).map(|it| it.cause);
            assert_eq!(
                cause.map(|it| it.ends_with(end.unwrap())),
                end.map(|_| true),
                "{kubernetes}"
            );
        }
        let chart = include_str!("../../../../charts/aliquot/Chart.yaml");
        assert!(chart.contains(&format!("kubeVersion: \">=1.{OLDEST_MINOR}.")));
    }
}
