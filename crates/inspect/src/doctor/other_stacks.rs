//! Other programs that offer or place GPUs, and what they leave behind.

use std::collections::HashSet;

use aliquot_cluster::{node, pod};
use aliquot_model::Check;
use aliquot_model::report::finding::REMOVE_RIVAL;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::evidence::offered;
use super::notes::{Case, Notes};

/// A peer's scheduler goes on placing pods on a Node that has these.
const PEERS_NOTES: [&str; 6] = [
    "hami.io/mutex.lock",
    "hami.io/node-amd-register",
    "hami.io/node-handshake",
    "hami.io/node-nvidia-register",
    "volcano.sh/node-vgpu-handshake",
    "volcano.sh/node-vgpu-register",
];

fn is_gpu_plugin(pod: &Pod) -> bool {
    let mut paths = pod
        .spec
        .iter()
        .flat_map(|it| it.volumes.iter().flatten())
        .filter_map(|it| it.host_path.as_ref());
    let marks = ["gpu", "nvidia", "amd", "hami"];
    paths.any(|it| it.path.trim_end_matches('/').ends_with("/device-plugins"))
        && marks.iter().any(|mark| pod.name_any().contains(mark))
}

pub(super) fn check(
    case @ Case { snapshot, rules, evidence, is_installed }: &Case,
    notes: &mut Notes,
) {
    let pods = snapshot.pods_by_node();
    for node in &snapshot.nodes {
        let name = node.name_any();
        // Once Aliquot is there, each agent looks for itself, and the other nodes are not its concern.
        if let Some(resource) = offered(&rules.dialects, node).filter(|_| !is_installed) {
            let plugin = pods.get(&*name).into_iter().flatten().find(|it| is_gpu_plugin(it));
            let owner = plugin.map_or("another device plugin".to_owned(), |it| pod::owner(it));
            notes.add_on(
                &name,
                Check::RivalPlugin.problem(format!("{owner} offers {resource}"), REMOVE_RIVAL),
            );
        }
        let left: Vec<_> =
            PEERS_NOTES.into_iter().filter(|it| node.annotations().contains_key(*it)).collect();
        if !left.is_empty() && node::has_inventory(&node.metadata) {
            notes.add_on(&name, Check::Leftover.warning(
                "the Node has another stack's annotations, by which that one's scheduler would still use it",
                format!("run `kubectl annotate node NODE {}-`", left.join("- ")),
            ));
        }
    }
    if let Err(cause) = &evidence.webhooks {
        notes.skip("other stacks' webhooks", None, cause);
    }
    for name in &evidence.orphans {
        notes.add(Check::Leftover.warning(
            format!("the webhook {name} is left over, and its Service is gone"),
            format!("run `kubectl delete mutatingwebhookconfiguration {name}`"),
        ));
    }
    other_schedulers(case, notes);
}

fn other_schedulers(Case { snapshot, rules, evidence, .. }: &Case, notes: &mut Notes) {
    let is_known = |name: &str| {
        rules.config.profiles.iter().any(|it| it == name)
            || name == "default-scheduler"
            || name == "volcano" && rules.config.volcano_address.is_some()
    };
    let mut seen = HashSet::new();
    for pod in snapshot.pods.iter().filter(|it| pod::assignment(it).is_some()) {
        let name = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_deref());
        let Some(name) = name.filter(|name| !is_known(name) && seen.insert(*name)) else {
            continue;
        };
        notes.add(Check::OtherScheduler.warning(
            format!("the scheduler {name} places GPU pods, such as those of {}, and cannot see which cards have room", pod::owner(pod)),
            "drop the pods' schedulerName, or for Volcano set volcanoExtender.enabled",
        ));
    }
    // The chart always adds one expression, by which a namespace opts out.
    let own = evidence
        .own_webhook()
        .and_then(|it| it.webhooks.as_ref()?.first()?.namespace_selector.as_ref());
    let terms = own.map_or(0, |it| {
        it.match_labels.iter().flatten().count() + it.match_expressions.iter().flatten().count()
    });
    for node in
        snapshot.nodes.iter().filter(|node| terms > 1 && node::has_inventory(&node.metadata))
    {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        if !taints.any(|taint| taint.effect != "PreferNoSchedule") {
            notes.add_on(&node.name_any(), Check::OtherScheduler.warning(
                "GPU pods of the namespaces outside webhook.namespaceSelector can be sent here by a scheduler that cannot see which cards have room",
                "taint Aliquot's nodes, or empty the selector",
            ));
        }
    }
}
