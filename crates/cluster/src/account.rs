//! From a node's pods and claims to its account.

use std::collections::BTreeMap;

use aliquot_model::{CheckpointCards, Holder, Inventory, NodeAccount, RecordError, Uid};
use k8s_openapi::api::core::v1::Pod;

use crate::dialect::set::Dialects;
use crate::pod;
use crate::pod_state::PodState;

/// The pods that another device plugin gave their cards, as the kubelet's checkpoint shows them.
pub type Inherited = BTreeMap<Uid, CheckpointCards>;

/// `others` are the holders that are no pod of the API server's, such as claims.
pub fn of_node<'a>(
    dialects: &Dialects,
    inventory: Result<Inventory, RecordError>,
    inherited: &Inherited,
    pods: impl IntoIterator<Item = &'a Pod>,
    others: impl IntoIterator<Item = (Uid, Holder)>,
) -> NodeAccount {
    let devices = inventory.iter().flat_map(|it| &it.devices);
    let holder = |pod: &Pod| {
        let uid = pod::uid(pod);
        let holder = match pod::state(dialects, pod) {
            PodState::Assigned { holder, .. } => holder,
            PodState::Unassigned(it) => it.adoption.holder(inherited.get(&uid), devices.clone())?,
            _ => return None,
        };
        Some((uid, holder))
    };
    let holders: Vec<_> = pods.into_iter().filter_map(holder).chain(others).collect();
    NodeAccount::new(inventory, holders)
}
