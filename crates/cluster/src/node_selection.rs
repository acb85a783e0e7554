//! Which nodes a pod will take: its selector, its required node affinity and its tolerations.

use std::collections::BTreeMap;

use aliquot_model::request::selector;
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};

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

pub fn holds(requirement: &NodeSelectorRequirement, actual: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    selector::holds(&requirement.operator, values, actual.map(String::as_str))
}
