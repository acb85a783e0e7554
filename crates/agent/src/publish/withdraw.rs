//! Cleans up after an uninstall.

use aliquot_cluster::autoscaling::identity::OWN_LABEL;
use aliquot_cluster::autoscaling::protection::Protection;
use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::node::capacity;
use aliquot_labeller::labels::{self, neutral};
use aliquot_model::{Inventory, NodeReport, Record};
use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::node::{set_metadata, set_resources};
use crate::reconcile::node::{AMPLE, Changes};

/// A cordon is the operator's own, and its card is as faulty after a reinstall as before.
const RECORDS: [&str; 2] = [Inventory::NAME, NodeReport::NAME];

/// Takes from every Node all that the agents and the scheduler put there.
pub async fn withdraw(dialects: &Dialects, keep_vendor_labels: bool) -> anyhow::Result<()> {
    let client = Client::try_default().await.context("connecting to Kubernetes")?;
    let mut page = ListParams::default().limit(200);
    loop {
        let nodes =
            Api::<Node>::all(client.clone()).list(&page).await.context("listing the nodes")?;
        for node in &nodes {
            let Some(Traces { labels, resources }) = traces(node, dialects, keep_vendor_labels)
            else {
                continue;
            };
            set_resources(&client, node, &resources).await?;
            let mut annotations = Protection::read(&node.metadata).changes(false);
            annotations.extend(RECORDS.map(|key| (key.to_owned(), None)));
            set_metadata(&client, node, &labels, &annotations).await?;
            tracing::info!(node = node.name_any(), "cleaned up");
        }
        match nodes.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(()),
        }
    }
}

struct Traces {
    labels: Changes,
    resources: Changes,
}

/// A Node with no inventory may have gone back to another stack, whose labels and counts must stay.
fn traces(node: &Node, dialects: &Dialects, keep_vendor_labels: bool) -> Option<Traces> {
    let is_served = node.annotations().contains_key(Inventory::NAME);
    let owns = if is_served && !keep_vendor_labels { labels::is_ours } else { neutral::owns };
    let labels: Changes = node
        .labels()
        .keys()
        .filter(|key| owns(key) || *key == OWN_LABEL)
        .map(|key| (key.clone(), None))
        .collect();
    // A resource left at 0 makes the kubelet refuse the pods of whatever comes next.
    let resources = capacity(node)
        .filter(|(name, amount)| dialects.has(name) && (is_served || *amount == AMPLE))
        .map(|(name, _)| (name.to_owned(), None))
        .collect();
    let has_record = RECORDS.iter().any(|key| node.annotations().contains_key(*key));
    let was_served = has_record || node.labels().keys().any(|key| neutral::owns(key));
    was_served.then_some(Traces { labels, resources })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_that_went_back_to_another_stack_loses_only_what_is_ours_alone() {
        let removed = |record: &str, label: &str| {
            let labels = json!({label: "1", "nvidia.com/gpu.count": "1", "pool": "ml"});
            let capacity = json!({"cpu": "8", "nvidia.com/gpu": "10", "nvidia.com/gpumem": AMPLE});
            let metadata = json!({"annotations": {record: ""}, "labels": labels});
            let node = json!({"metadata": metadata, "status": {"capacity": capacity}});
            let node = serde_json::from_value(node).unwrap();
            let Traces { labels, resources } = traces(&node, &Dialects::default(), false)?;
            Some(labels.into_keys().chain(resources.into_keys()).collect::<Vec<_>>().join(" "))
        };
        let ours = "aliquot.dev/gpu.count";
        assert_eq!(
            removed(Inventory::NAME, ours).unwrap(),
            "aliquot.dev/gpu.count nvidia.com/gpu.count nvidia.com/gpu nvidia.com/gpumem"
        );
        for left in ["note", NodeReport::NAME] {
            assert_eq!(removed(left, ours).unwrap(), "aliquot.dev/gpu.count nvidia.com/gpumem");
        }
        assert_eq!(removed("note", "zone"), None);
    }
}
