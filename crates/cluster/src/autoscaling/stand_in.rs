//! A pod that never runs, and that an autoscaler can satisfy only with one more node of a pool.
//!
//! It requests nothing. An autoscaler also counts the real pods that it understands, and can then
//! put those on the same imagined node, rather than add one node for them and one for this.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::Toleration;
use serde_json::{Value, json};

use super::identity::Identity;
use super::pool::{Pool, Undecided};
use crate::node_selection::HOSTNAME;

/// No scheduler has this name.
pub const SCHEDULER: &str = "aliquot-stand-in";

/// Its value is the pool's name.
pub const LABEL: &str = "aliquot.dev/stand-in";

/// Those with the same value need a node each. Others may share one, if the autoscaler finds that
/// their selectors allow it, and get more in a later round.
const GROUP_LABEL: &str = "aliquot.dev/stand-in-group";

/// For the real pods with shares. Cluster Autoscaler would count them by their slots and CPU, and
/// add nodes also for those that are over quota.
pub const NO_SCALE_UP: (&str, &str) =
    ("cluster-autoscaler.kubernetes.io/pod-scale-up-delay", "87600h");

#[derive(Debug)]
pub struct StandIn<'a> {
    pub pool: &'a Pool,
    pub undecided: Undecided,
    /// Those of all the pods that it stands for.
    pub tolerations: Vec<Toleration>,
    /// The pool's nodes that are in use, where it would seem to fit.
    pub used_nodes: Vec<Identity>,
}

/// Each by its name. That follows from the spec, so one that is still right is never made again.
pub fn manifests(prefix: &str, all: &[StandIn]) -> BTreeMap<String, Value> {
    let mut twins = BTreeMap::<String, usize>::new();
    let manifest = |it: &StandIn| {
        let (pool, group) =
            (&it.pool.name, digest(&json!([it.undecided.selector, it.undecided.terms])));
        let spec = it.spec(&group);
        let stem = format!("{prefix}-stand-in-{pool}-{}", digest(&spec));
        let name =
            format!("{stem}-{}", twins.entry(stem.clone()).and_modify(|it| *it += 1).or_default());
        let metadata = json!({"name": name, "labels": {LABEL: pool, GROUP_LABEL: group}});
        (name, json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
    };
    all.iter().map(manifest).collect()
}

fn digest(value: &Value) -> String {
    let mut hasher = DefaultHasher::new();
    value.to_string().hash(&mut hasher);
    format!("{:08x}", hasher.finish() >> 32)
}

/// What a scheduler would say of it, and what an autoscaler looks for.
pub fn condition() -> Value {
    json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable",
        "message": "it stands for GPU pods that need one more node, and goes once they have it"})
}

impl StandIn<'_> {
    fn spec(&self, group: &str) -> Value {
        let mut used = BTreeMap::<_, Vec<_>>::new();
        self.used_nodes.iter().for_each(|it| used.entry(it.label).or_default().push(&it.value));
        let unused =
            used.iter().map(|(key, all)| json!({"key": key, "operator": "NotIn", "values": all}));
        let Undecided { selector, terms } = &self.undecided;
        let terms = terms.iter().map(Vec::as_slice).chain(terms.is_empty().then_some(&[][..]));
        let terms: Vec<_> = terms
            .map(|term| Vec::from_iter(term.iter().map(|it| json!(it)).chain(unused.clone())))
            .filter(|term| !term.is_empty())
            .map(|term| json!({"matchExpressions": term}))
            .collect();
        let required = "requiredDuringSchedulingIgnoredDuringExecution";
        let others = json!({"matchLabels": {GROUP_LABEL: group}});
        let confined = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
        json!({
            "schedulerName": SCHEDULER,
            "automountServiceAccountToken": false,
            "containers": [{"name": "none", "image": "none", "securityContext": confined}],
            "nodeSelector": BTreeMap::from_iter(selector.iter().chain(&self.pool.node_selector)),
            "tolerations": self.tolerations,
            "affinity": {
                "nodeAffinity": (!terms.is_empty()).then(|| json!({required: {"nodeSelectorTerms": terms}})),
                "podAntiAffinity": {required: [{"labelSelector": others, "topologyKey": HOSTNAME}]},
            },
        })
    }
}
