//! Who is on the node, by the API server, the kubelet's checkpoint and the prepared claims, and on which cards.

use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::view::NodeView;
use aliquot_cluster::{claim, pod};
use aliquot_devices::scan::Gpu;
use aliquot_model::{
    CheckpointCards, Claim, Device, DeviceId, Holder, LiveUsage, NodeAccount, Place, Uid, Vendor,
};
use k8s_openapi::api::core::v1::{Node, Pod};

use crate::container::Token;
use crate::discovery::hardware::Hardware;
use crate::kubelet::checkpoint::{Checkpoint, Entry, Foreign};

pub type Pods = BTreeMap<Uid, Arc<Pod>>;

pub fn live(pods: impl IntoIterator<Item = Arc<Pod>>) -> Pods {
    pods.into_iter().filter(|it| !pod::has_ended(it)).map(|it| (pod::uid(&it), it)).collect()
}

#[derive(Default)]
pub struct NodePods {
    pub dialects: Dialects,
    /// Those that have not ended.
    pub pods: Pods,
    pub checkpoint: Checkpoint,
    /// Those that are prepared, whether or not their pods are still known.
    pub claims: Vec<(Token, Claim)>,
    /// Those that are prepared, and whose records cannot be read.
    pub damaged_claims: Vec<Token>,
}

impl NodePods {
    /// The live pods' entries that have a token of ours.
    pub fn own(&self) -> impl Iterator<Item = &Entry> {
        self.checkpoint.own.iter().filter(|it| self.pods.contains_key(&it.pod))
    }

    /// The live pods' entries for GPU resources that have no token of ours.
    pub fn foreign(&self) -> impl Iterator<Item = &Foreign> {
        let entries = self.checkpoint.foreign.iter();
        entries.filter(|it| self.pods.contains_key(&it.pod) && self.dialects.covers(&it.resource))
    }

    /// The pods that another plugin gave their cards.
    pub fn inherited(&self, gpus: &[Gpu]) -> BTreeMap<Uid, CheckpointCards> {
        let mut pods = BTreeMap::<_, CheckpointCards>::new();
        // One of ours can be given an amount's ids that a predecessor's pod has only just left.
        let is_ours = |it: &Foreign| {
            it.is_filler() || self.checkpoint.own.iter().any(|own| own.pod == it.pod)
        };
        for entry in self.foreign().filter(|entry| !is_ours(entry)) {
            let containers = pods.entry(entry.pod.clone()).or_default();
            let cards = containers.entry(entry.container.clone()).or_default();
            cards.extend(
                cards_of(entry, gpus)
                    .into_iter()
                    .filter(|id| !cards.contains(id))
                    .collect::<Vec<_>>(),
            );
        }
        pods
    }

    /// The MIG instances that the pods' assignments and the claims name.
    pub fn places(&self) -> Vec<(DeviceId, Place)> {
        let assignments = self.pods.values().filter_map(|it| pod::assignment(it)?.ok());
        let of_pods = assignments.flat_map(|it| it.containers.into_values().flatten());
        let grants = of_pods.chain(self.claims.iter().flat_map(|(_, it)| it.grants(None)));
        grants.filter_map(|it| Some((it.id, it.share.place()?))).collect()
    }

    /// `deleted` are the containers that have outlived their pods.
    pub fn account(&self, hardware: &Hardware, deleted: Vec<(Uid, Holder)>) -> NodeAccount {
        let claims = self.claims.iter().map(|(token, claim)| (token.uid(), claim.holder()));
        let (inherited, pods) =
            (self.inherited(&hardware.gpus), self.pods.values().map(Arc::as_ref));
        aliquot_cluster::account::of_node(
            &self.dialects,
            Ok(hardware.inventory()),
            &inherited,
            pods,
            claims.chain(deleted),
        )
    }

    pub fn view(&self, node: &Node, usage: &LiveUsage) -> NodeView {
        let claims = self.claims.iter().map(|(token, it)| (token.uid(), it.clone()));
        let pods = self.pods.values().map(Arc::as_ref);
        NodeView::new(&self.dialects, node, pods, &claims.collect::<Vec<_>>()).with_use(usage)
    }

    /// Each prepared claim, once for each pod that uses it.
    pub fn claimants(&self) -> impl Iterator<Item = (&Token, &Claim, &Arc<Pod>)> {
        self.claims.iter().flat_map(|(token, claim)| {
            let users = self.pods.values().filter(|pod| !claim::uses_of(pod, claim).is_empty());
            users.map(move |pod| (token, claim, pod))
        })
    }
}

/// The vendors' plugins name cards by their ids. The peers' ids name none, but their replies do.
fn cards_of(entry: &Foreign, gpus: &[Gpu]) -> Vec<DeviceId> {
    let ids = |is_meant: &dyn Fn(&Gpu) -> bool| -> Vec<_> {
        let meant = gpus.iter().filter(|gpu| !gpu.device.stands_for_instances() && is_meant(gpu));
        meant.map(|gpu| gpu.device.id.clone()).collect()
    };
    let by_uuid = |names: Vec<&str>| {
        let found = ids(&|gpu| names.contains(&gpu.device.id.0.as_str()));
        // A part of the cards would pass for all of them.
        let is_whole = names.iter().all(|name| found.iter().any(|id| id.0 == *name));
        if is_whole { found } else { Vec::new() }
    };
    // A time-sliced card's ids end in `::` and a number.
    let unsliced = entry.ids.iter().map(|id| id.split_once("::").map_or(&**id, |(card, _)| card));
    let is_rendering = |gpu: &Gpu| {
        let node = format!("/renderD{}", gpu.device.minor.0);
        gpu.device.vendor == Vendor::Amd && entry.nodes.iter().any(|path| path.ends_with(&node))
    };
    let is_at_address = |Device { pci, .. }: &Device| pci.iter().any(|it| entry.ids.contains(it));
    let witnesses = [
        by_uuid(unsliced.collect()),
        by_uuid(entry.visible.split(',').map(str::trim).collect()),
        ids(&is_rendering),
        ids(&|gpu| is_at_address(&gpu.device)),
    ];
    witnesses.into_iter().find(|cards| !cards.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::gpu;

    #[test]
    fn each_predecessors_entry_shows_its_cards_or_none() {
        let mut gpus = [gpu("GPU-a", 0), gpu("GPU-b", 1), gpu("amd-0", 128), gpu("amd-1", 129)];
        for Gpu { device, .. } in &mut gpus[2..] {
            (device.vendor, device.pci) = (Vendor::Amd, Some("0000:1a:00.0".into()));
        }
        let cases = [
            ("NVIDIA's", "GPU-b", "1", "", "GPU-b"),
            ("NVIDIA's, time-sliced", "GPU-a::3 GPU-a::4", "void", "", "GPU-a"),
            ("HAMi's, whose id is of another card", "GPU-a-7", "GPU-b", "", "GPU-b"),
            ("tkestack's", "tencent.com/vcuda-core-1", "GPU-a,GPU-b", "", "GPU-a GPU-b"),
            ("a card that is gone", "GPU-a GPU-c", "GPU-a,GPU-c", "", ""),
            ("an amount", "GPU-a-memory-1", "", "", ""),
            ("an AMD partition", "amdgpu_xcp_1", "", "/dev/dri/renderD129", "amd-1"),
            ("an AMD address alone", "0000:1a:00.0", "", "", "amd-0 amd-1"),
        ];
        for (case, ids, visible, node, cards) in cases {
            let entry = Foreign {
                pod: Uid("".into()),
                container: String::new(),
                resource: String::new(),
                ids: ids.split(' ').map(String::from).collect(),
                visible: visible.into(),
                nodes: vec![node.into()],
            };
            let found: Vec<_> = cards_of(&entry, &gpus).into_iter().map(|id| id.0).collect();
            assert_eq!(found.join(" "), cards, "{case}");
        }
    }
}
