//! Which nodes a pod will take: its selector, its required node affinity and its tolerations.

use std::collections::BTreeMap;

use aliquot_model::request::selector;
use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};

use crate::labels::Labels;

/// The effect of a taint that keeps no pod off.
pub const SOFT_TAINT: &str = "PreferNoSchedule";

pub const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSelection {
    pub selector: BTreeMap<String, String>,
    /// Any one term will do.
    pub affinity: Option<Vec<NodeSelectorTerm>>,
    pub tolerations: Vec<Toleration>,
}

impl Eq for NodeSelection {}

impl NodeSelection {
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required =
            affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.clone());
        Self {
            selector: spec.node_selector.clone().unwrap_or_default(),
            affinity: required.map(|selector| selector.node_selector_terms),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
        }
    }

    /// Whether a node meets the selector and the affinity. `label` gives its labels.
    pub fn selects<'a>(&self, name: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let has_a_term = |terms: &Vec<_>| terms.iter().any(|term| satisfies(term, name, &label));
        self.selector.iter().all(|(key, value)| label(key) == Some(value))
            && self.affinity.as_ref().is_none_or(has_a_term)
    }

    pub fn allows(&self, name: &str, node: &NodeTraits) -> bool {
        !node.taints.iter().any(|it| self.is_repelled_by(it))
            && self.selects(name, |key| node.labels.get(key))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let text = |field: &'_ Option<String>| field.clone().unwrap_or_default();
        self.tolerations.iter().any(|it| {
            let (key, effect) = (text(&it.key), text(&it.effect));
            (key.is_empty() || key == taint.key)
                && (effect.is_empty() || effect == taint.effect)
                && (text(&it.operator) == "Exists" || text(&it.value) == text(&taint.value))
        })
    }

    pub fn is_repelled_by(&self, taint: &Taint) -> bool {
        taint.effect != SOFT_TAINT && !self.tolerates(taint)
    }
}

/// What pods select a node by.
#[derive(Clone, Debug, Default)]
pub struct NodeTraits {
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

impl NodeTraits {
    pub fn of(node: &Node) -> Self {
        Self { labels: Labels::of(node.metadata.labels.as_ref()), taints: taints(node) }
    }
}

/// With that of a cordon, which its controller adds only a moment later.
pub fn taints(node: &Node) -> Vec<Taint> {
    let spec = node.spec.clone().unwrap_or_default();
    let mut taints = spec.taints.unwrap_or_default();
    let (key, effect) = ("node.kubernetes.io/unschedulable".to_owned(), "NoSchedule".into());
    if spec.unschedulable == Some(true) && taints.iter().all(|it| it.key != key) {
        taints.push(Taint { key, effect, ..Taint::default() });
    }
    taints
}

pub fn satisfies<'a>(
    term: &NodeSelectorTerm,
    name: &str,
    label: impl Fn(&str) -> Option<&'a str>,
) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|it| holds(it, label(&it.key)));
    let fields = term.match_fields.iter().flatten().map(|it| holds(it, Some(name)));
    // An empty term matches nothing.
    labels.chain(fields).reduce(|all, next| all && next).unwrap_or(false)
}

pub fn holds(requirement: &NodeSelectorRequirement, actual: Option<&str>) -> bool {
    selector::holds(
        &requirement.operator,
        requirement.values.as_deref().unwrap_or_default(),
        actual,
    )
}
