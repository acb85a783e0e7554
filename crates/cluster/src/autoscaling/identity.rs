//! The label by which a stand-in keeps off one Node.
//!
//! Cluster Autoscaler copies all other labels of a Node to the nodes that it imagines, so for it
//! only the host name will do. Karpenter ignores a pod that selects by the host name.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::node_selection::HOSTNAME;

/// Karpenter's nodes have it.
pub const NODE_POOL: &str = "karpenter.sh/nodepool";

/// The agent gives it to those, with the Node's UID.
pub const OWN_LABEL: &str = "aliquot.dev/node";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub label: &'static str,
    pub value: String,
}

impl Identity {
    pub fn of(node: &ObjectMeta) -> Self {
        let label = |key| node.labels.as_ref()?.get(key);
        let (label, value) = match label(NODE_POOL) {
            Some(_) => (OWN_LABEL, node.uid.as_ref()),
            None => (HOSTNAME, label(HOSTNAME).or(node.name.as_ref())),
        };
        Self { label, value: value.cloned().unwrap_or_default() }
    }

    /// The label that the agent has yet to write, if any.
    pub fn missing_from(node: &ObjectMeta) -> Option<Self> {
        let written = node.labels.as_ref()?.get(OWN_LABEL);
        Some(Self::of(node)).filter(|it| it.label == OWN_LABEL && written != Some(&it.value))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn only_a_node_of_karpenters_needs_our_label_and_only_until_it_has_its_own_value() {
        let read = |labels: Value| {
            let node = from_value(json!({"name": "ash", "uid": "7", "labels": labels})).unwrap();
            let Identity { label, value } = Identity::of(&node);
            (format!("{label}={value}"), Identity::missing_from(&node).is_some())
        };
        assert_eq!(read(json!({HOSTNAME: "a"})), (format!("{HOSTNAME}=a"), false));
        // Karpenter makes up a value for a label that a pod has selected by.
        for (written, is_missing) in [("123", true), ("7", false)] {
            let labels = json!({HOSTNAME: "a", NODE_POOL: "gpu", OWN_LABEL: written});
            assert_eq!(read(labels), (format!("{OWN_LABEL}=7"), is_missing));
        }
    }
}
