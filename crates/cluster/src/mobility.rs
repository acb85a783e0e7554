//! Which pods may be moved, and how far.

use k8s_openapi::api::core::v1::{PodSpec, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::dialect::set::Dialects;
use crate::node_selection::NodeSelection;
use crate::pod_spec;

pub const MOVABLE: &str = "aliquot.dev/movable";

/// Their pods run until they are told to stop, and are always made again. A Job's would lose its work.
const REMAKERS: [&str; 3] = ["ReplicaSet", "ReplicationController", "StatefulSet"];

/// What keeps the autoscalers from moving a pod keeps Aliquot from it too.
const OPT_OUTS: [(&str, &str); 2] = [
    ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
    ("karpenter.sh/do-not-disrupt", "true"),
];

/// Where a moved pod's replacement can go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mobility {
    pub selection: NodeSelection,
    /// Whether it needs something of a node that only kube-scheduler can judge.
    pub is_tied: bool,
}

/// `None` for a pod that must not be moved.
pub fn read(dialects: &Dialects, pod: &ObjectMeta, spec: &PodSpec) -> Option<Mobility> {
    let says = |(key, value): (&str, &str)| {
        let written = pod.annotations.as_ref().and_then(|all| all.get(key));
        written.is_some_and(|it| it.trim().eq_ignore_ascii_case(value))
    };
    let controller =
        crate::object::controller(pod).filter(|it| !["DaemonSet", "Node"].contains(&&*it.kind))?;
    // Any other value, such as "no", was hardly meant as consent.
    let is_movable = match pod.annotations.as_ref().is_some_and(|all| all.contains_key(MOVABLE)) {
        true => says((MOVABLE, "true")),
        false => REMAKERS.contains(&&*controller.kind) && !OPT_OUTS.into_iter().any(says),
    };
    let has_claim = |it: &Volume| {
        it.persistent_volume_claim.is_some() || it.ephemeral.is_some() || it.host_path.is_some()
    };
    let is_tied = || {
        pod_spec::depends_on_neighbours(spec)
            || spec.volumes.iter().flatten().any(has_claim)
            || pod_spec::members(spec)
                .flat_map(pod_spec::Member::extended_resources)
                .any(|it| !dialects.has(it))
    };
    // These could not even go back to their own node while the old pod is there.
    let is_exclusive = pod_spec::is_solitary(pod, spec) || spec.resource_claims.is_some();
    (is_movable && !is_exclusive && !names_its_node(pod))
        .then(|| Mobility { selection: NodeSelection::of(spec), is_tied: is_tied() })
}

/// Whether its template has `nodeName`. A Binding leaves no trace in the managed fields.
pub fn names_its_node(pod: &ObjectMeta) -> bool {
    let mut fields = pod.managed_fields.iter().flatten().filter_map(|it| it.fields_v1.as_ref());
    fields.any(|it| !it.0["f:spec"]["f:nodeName"].is_null())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Whether it is tied to its node, if it may be moved at all.
    fn is_tied(owner: &str, annotations: Value, mut spec: Value) -> Option<bool> {
        let owners = json!([{"apiVersion": "v1", "kind": owner, "name": "it", "uid": "1", "controller": !owner.is_empty()}]);
        let metadata =
            from_value(json!({"annotations": annotations, "ownerReferences": owners})).unwrap();
        spec["containers"] = json!([{"name": "main"}]);
        read(&Dialects::default(), &metadata, &from_value(spec).unwrap()).map(|it| it.is_tied)
    }

    #[test]
    fn only_what_is_sure_to_be_made_again_is_moved_unless_its_owner_says_otherwise() {
        let volume =
            json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]});
        assert_eq!(is_tied("ReplicaSet", json!({}), json!({})), Some(false));
        assert_eq!(is_tied("StatefulSet", json!({}), volume), Some(true));
        assert_eq!(is_tied("Job", json!({MOVABLE: "true"}), json!({})), Some(false));
        for (owner, annotations) in [
            ("Job", json!({})),
            ("", json!({MOVABLE: "true"})),
            ("DaemonSet", json!({MOVABLE: "true"})),
            ("ReplicaSet", json!({MOVABLE: "False"})),
            ("ReplicaSet", json!({MOVABLE: "no"})),
            ("ReplicaSet", json!({"karpenter.sh/do-not-disrupt": "true"})),
        ] {
            assert_eq!(
                is_tied(owner, annotations.clone(), json!({})),
                None,
                "{owner} {annotations}"
            );
        }
    }
}
