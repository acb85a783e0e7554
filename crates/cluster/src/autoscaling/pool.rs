//! A node that an autoscaler could add, as far as it is known before it exists.

use std::collections::BTreeMap;

use aliquot_model::config::autoscaling::{NodePool, PoolTaint};
use aliquot_model::{
    Device, DeviceId, Host, Index, Inventory, Minor, NodeAccount, Policy, Quantity, Record,
    Request, Vendor,
};
use aliquot_placement::{ClusterState, Placer};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Taint};

use crate::node_selection::{HOSTNAME, NodeSelection, holds};

type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub node_selector: Labels,
    /// Those of the selector too.
    labels: Labels,
    taints: Vec<Taint>,
    pub allocatable: Host,
    pub inventory: Inventory,
}

#[derive(Debug, thiserror::Error)]
#[error("the pool {pool} of autoscaling.pools: {cause}")]
pub struct BadPool {
    pool: String,
    cause: String,
}

/// What a pod asks of labels that its pool does not list. The autoscaler may know them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Undecided {
    pub selector: Labels,
    /// Any one list will do. With none, nothing is asked.
    pub terms: Vec<Vec<NodeSelectorRequirement>>,
}

impl Undecided {
    pub fn count(&self) -> usize {
        self.selector.len() + self.terms.iter().map(Vec::len).min().unwrap_or(0)
    }
}

/// The pools whose labels and taints let a pod in, the likeliest first.
pub fn choices<'a>(pools: &'a [Pool], pod: &NodeSelection) -> Vec<(&'a Pool, Undecided)> {
    // Each pool's selector is its alone.
    let is_named = pools.iter().any(|pool| pool.has(&pod.selector));
    let pools = pools.iter().filter(|pool| !is_named || pool.has(&pod.selector));
    let open = pools.filter_map(|pool| Some((pool, pool.admit(pod)?)));
    // A label that one pool lists and another does not is most likely the first one's alone.
    open.sorted_by_key(|(_, undecided)| undecided.count()).collect()
}

impl Pool {
    pub fn new(pool: &NodePool) -> Result<Self, BadPool> {
        let bad = |cause: String| BadPool { pool: pool.name.clone(), cause };
        let size = |text: &String| text.parse::<Quantity>().map_err(|it| bad(it.to_string()));
        let mut inventory = Inventory::default();
        for cards in &pool.gpus {
            let (vendor, memory) = (cards.vendor.unwrap_or(Vendor::Nvidia), size(&cards.memory)?);
            for _ in 0..cards.count.get() {
                let id = DeviceId(format!("new-{}", inventory.devices.len()));
                let index = inventory.of(vendor).count().try_into().unwrap_or(u32::MAX);
                let (product, memory) = (cards.product.clone(), memory.mebibytes());
                let card = Device::new(id, vendor, Index(index), Minor(index), product, memory);
                let slots = cards.slots.map_or(card.slots, |it| it.get().into());
                inventory.devices.push(Device { slots, numa: Some(0), ..card });
            }
        }
        if let Some(cause) = inventory.flaw() {
            return Err(bad(cause.to_string()));
        }
        let millicores = size(&pool.cpu)?.thousandths().try_into().unwrap_or(u64::MAX);
        let taint = |it: &PoolTaint| {
            let PoolTaint { key, value, effect } = it.clone();
            Taint { key, value, effect, time_added: None }
        };
        // No pod can have named a node that is yet to come, and no label can be this one.
        let given = [("kubernetes.io/os", "linux"), (HOSTNAME, "a new one")];
        let given = given.map(|(key, value)| (key.to_owned(), value.to_owned()));
        Ok(Self {
            name: pool.name.clone(),
            node_selector: pool.node_selector.clone(),
            labels: [given.into(), pool.labels.clone(), pool.node_selector.clone()]
                .into_iter()
                .flatten()
                .collect(),
            taints: pool.taints.iter().map(taint).collect(),
            allocatable: Host { millicores, memory: size(&pool.memory)?.mebibytes() },
            inventory,
        })
    }

    /// Whether a node with these labels is one of its own.
    pub fn has(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Whether an empty node has room for the pod.
    pub fn could_hold(&self, request: &Request) -> bool {
        let node = NodeAccount::new(Ok(self.inventory.clone()), []);
        self.allocatable.checked_sub(request.host).is_some()
            && Placer::new(request, Policy::default(), &ClusterState::default()).fits(&node)
    }

    /// `None` if what is known of the pool rules the pod out.
    fn admit(&self, pod: &NodeSelection) -> Option<Undecided> {
        let is_known = |key: &String| self.labels.contains_key(key);
        let (known, selector): (Labels, _) =
            pod.selector.clone().into_iter().partition(|(key, _)| is_known(key));
        if self.taints.iter().any(|it| pod.is_repelled_by(it))
            || known.iter().any(|(key, value)| self.labels.get(key) != Some(value))
        {
            return None;
        }
        let open_part = |term: &NodeSelectorTerm| {
            let (known, open): (Vec<_>, Vec<_>) =
                term.match_expressions.iter().flatten().cloned().partition(|it| is_known(&it.key));
            // The only field is the name, and a new node's is one that no pod has named.
            let fields = term.match_fields.iter().flatten().map(|it| holds(it, None));
            let verdicts = known
                .iter()
                .map(|it| holds(it, self.labels.get(&it.key).map(String::as_str)))
                .chain(fields);
            // An empty term matches nothing.
            verdicts.reduce(|all, next| all && next).unwrap_or(!open.is_empty()).then_some(open)
        };
        let Some(affinity) = &pod.affinity else {
            return Some(Undecided { selector, terms: Vec::new() });
        };
        let terms: Vec<_> = affinity.iter().filter_map(open_part).collect();
        let is_met = terms.iter().any(Vec::is_empty);
        (!terms.is_empty())
            .then(|| Undecided { selector, terms: if is_met { Vec::new() } else { terms } })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_pod_is_judged_by_what_the_pool_lists_and_the_rest_is_left_to_the_autoscaler() {
        let pool = json!({"name": "a", "nodeSelector": {"pool": "a"}, "labels": {"tier": "2"},
            "taints": [{"key": "gpu", "effect": "NoSchedule"}], "cpu": "8", "memory": "9Gi",
            "gpus": [{"product": "A10", "memory": "24Gi", "count": 1}]});
        let pool = Pool::new(&from_value(pool).unwrap()).unwrap();
        let term = |key, operator, value| {
            let list = if key == "metadata.name" { "matchFields" } else { "matchExpressions" };
            json!({list: [{"key": key, "operator": operator, "values": [value]}]})
        };
        let undecided = |selector: Value, terms: Option<Value>| {
            let pod = NodeSelection {
                selector: from_value(selector).unwrap(),
                affinity: terms.map(|it| from_value(it).unwrap()),
                tolerations: from_value(json!([{"operator": "Exists"}])).unwrap(),
            };
            pool.admit(&pod).map(|it| it.count())
        };
        assert_eq!(pool.admit(&NodeSelection::default()), None, "it is tainted");
        assert_eq!(undecided(json!({"pool": "a", "tier": "2"}), None), Some(0));
        assert_eq!(undecided(json!({"pool": "a", "zone": "z"}), None), Some(1));
        assert_eq!(undecided(json!({"tier": "1"}), None), None);
        assert_eq!(undecided(json!({HOSTNAME: "ash"}), None), None);
        for (terms, count) in [
            (json!([term("tier", "Gt", "1"), term("zone", "In", "z")]), Some(0)),
            (json!([term("tier", "Gt", "2"), term("zone", "In", "z")]), Some(1)),
            (json!([term("pool", "NotIn", "a"), {}]), None),
            (json!([term("metadata.name", "In", "ash")]), None),
            (json!([term("metadata.name", "NotIn", "ash")]), Some(0)),
        ] {
            assert_eq!(undecided(json!({}), Some(terms.clone())), count, "{terms}");
        }
    }
}
