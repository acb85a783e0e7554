//! Who holds what on every node.
//!
//! It records facts and refuses none: a card that shrank, or a pod on a node not yet seen,
//! is booked all the same. Placement then finds no room there.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aliquot_model::account::holder::Charge;
use aliquot_model::{
    Holder, Host, Inventory, NodeAccount, Policy, Quota, QuotaScope, RecordError, Request, Uid,
};
use internment::ArcIntern;

use crate::headroom::Arrival;
use crate::headroom::outlook::Outlook;
use crate::quota::{Allowance, CAPS, GUARANTEES, OverQuota, QuotaUsage, Side};

/// Where a change may have made room.
#[derive(Debug)]
pub struct Freed {
    pub node: String,
    /// The namespace, if it has a quota.
    pub quota: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct ClusterState {
    nodes: BTreeMap<String, NodeAccount>,
    node_of: HashMap<Uid, ArcIntern<String>>,
    usages: BTreeMap<String, QuotaUsage>,
    /// The namespaces that have a guarantee.
    guaranteed: BTreeSet<String>,
    /// The node of each pod that has no GPU, and what it requests there.
    non_gpu_pods: HashMap<Uid, (String, Host)>,
    outlook: Outlook,
}

/// By their facts. What the policy has learnt also depends on pods that have gone.
impl PartialEq for ClusterState {
    fn eq(&self, other: &Self) -> bool {
        (&self.nodes, &self.node_of, &self.usages, &self.non_gpu_pods)
            == (&other.nodes, &other.node_of, &other.usages, &other.non_gpu_pods)
    }
}

impl ClusterState {
    /// `policy` is the cluster's.
    pub fn new(policy: Policy) -> Self {
        Self { outlook: Outlook::new(policy), ..Self::default() }
    }

    /// The quotas and what is spent of them, with no node. It is for placing pods on imagined ones.
    pub fn quotas_alone(&self) -> Self {
        let capped = self.usages.iter().filter(|(_, usage)| !usage.quotas.is_empty());
        let usages = capped.map(|(namespace, usage)| (namespace.clone(), usage.clone()));
        Self { usages: usages.collect(), ..Self::default() }
    }

    /// The account of a node that has cards or GPU pods.
    pub fn node(&self, name: &str) -> Option<&NodeAccount> {
        self.nodes.get(name)
    }

    /// In order of name.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &NodeAccount)> + Clone {
        self.nodes.iter().map(|(name, account)| (name.as_str(), account))
    }

    pub fn holders(&self) -> impl Iterator<Item = &Uid> {
        self.node_of.keys()
    }

    pub fn holds(&self, pod: &Uid) -> bool {
        self.node_of.contains_key(pod)
    }

    /// The node on which `pod` holds something, and what.
    pub fn holder(&self, pod: &Uid) -> Option<(&str, &Holder)> {
        let node = self.node_of.get(pod)?;
        Some((node, self.node(node)?.holder(pod)?))
    }

    /// Returns whether anything changed. A node that is gone has an empty inventory.
    pub fn set_inventory(&mut self, node: &str, inventory: Result<Inventory, RecordError>) -> bool {
        let next = self.node(node).unwrap_or(&NodeAccount::default()).with_inventory(inventory);
        next.map(|next| self.edit(node, |account| *account = next)).is_some()
    }

    /// The CPU and memory that a node has for pods. `None` if it is gone, or does not say.
    pub fn set_allocatable(&mut self, node: &str, allocatable: Option<Host>) {
        let allocatable = allocatable.map(Host::bounded);
        if self.node(node).and_then(|account| account.allocatable) != allocatable {
            self.edit(node, |account| account.allocatable = allocatable);
        }
    }

    /// Records where a pod with no GPU is, and what it requests there. `None` for nowhere.
    pub fn set_non_gpu_pod(&mut self, pod: &Uid, stay: Option<(String, Host)>) {
        let stay = stay.map(|(node, host)| (node, host.bounded()));
        if self.non_gpu_pods.get(pod) == stay.as_ref() {
            return;
        }
        if let Some((node, host)) = self.non_gpu_pods.remove(pod) {
            self.edit(&node, |account| {
                account.non_gpu_pods = account.non_gpu_pods.saturating_sub(host)
            });
        }
        if let Some((node, host)) = stay {
            self.edit(&node, |account| {
                account.non_gpu_pods = account.non_gpu_pods.saturating_add(host)
            });
            self.non_gpu_pods.insert(pod.clone(), (node, host));
        }
    }

    pub fn non_gpu_pods(&self) -> impl Iterator<Item = &Uid> {
        self.non_gpu_pods.keys()
    }

    /// Tells the policy of a pod, whether it is placed or not.
    pub fn note(&mut self, arrival: Arrival, request: &Request) {
        self.outlook.note(arrival, request);
    }

    /// Brings the policy up to date, if that is due. Until the first call it is best fit.
    pub fn learn(&mut self) {
        self.outlook.learn(&self.nodes);
    }

    /// Spares the next pods from being offered a node that they would refuse. It lasts until the node changes.
    pub fn bar(&mut self, node: &str, is_barred: bool) {
        if let Some(class) = self.node(node).and_then(NodeAccount::class) {
            self.outlook.bar(node, class, is_barred);
        }
    }

    pub(crate) fn outlook(&self) -> &Outlook {
        &self.outlook
    }

    /// Returns whether anything changed. A quota that is gone has no caps.
    pub fn set_quota(&mut self, namespace: &str, name: &str, quota: Quota) -> bool {
        let (changed, has_guarantee) = self.edit_usage(namespace, |usage| {
            let before = usage.quotas.remove(name);
            let after = Some(quota).filter(|quota| !quota.is_blank());
            let changed = before != after;
            usage.quotas.extend(after.map(|quota| (name.to_owned(), quota)));
            (changed, usage.quotas.values().any(|quota| !quota.guarantees.is_empty()))
        });
        self.guaranteed.remove(namespace);
        self.guaranteed.extend(has_guarantee.then(|| namespace.to_owned()));
        changed
    }

    /// By namespace and name.
    pub fn quotas(&self) -> impl Iterator<Item = (&str, &str)> {
        self.usages.iter().flat_map(|(namespace, usage)| {
            usage.quotas.keys().map(move |name| (namespace.as_str(), name.as_str()))
        })
    }

    /// Whether the namespace holds cards, or has a quota on them.
    pub fn has_usage(&self, namespace: &str) -> bool {
        self.usages.contains_key(namespace)
    }

    /// What is left of the caps on a pod.
    pub fn allowances(&self, scope: &QuotaScope) -> Vec<Allowance> {
        self.covering(scope, CAPS)
    }

    pub(crate) fn guarantees(&self, scope: &QuotaScope) -> Vec<Allowance> {
        self.covering(scope, GUARANTEES)
    }

    fn covering(&self, scope: &QuotaScope, side: Side) -> Vec<Allowance> {
        let usage = self.usages.get(&scope.namespace);
        usage.map(|usage| usage.allowances(Some(&scope.scopes), side)).unwrap_or_default()
    }

    pub fn has_guarantees(&self) -> bool {
        !self.guaranteed.is_empty()
    }

    /// Whether guarantees bound all that a pod asks for, so that it may be owed its room.
    pub fn is_guaranteed(&self, request: &Request) -> bool {
        self.guaranteed.contains(&request.scope.namespace) && {
            let guarantees = self.guarantees(&request.scope);
            request.asks.iter().all(|each| guarantees.iter().any(|it| it.measures(&each.ask)))
        }
    }

    /// Whether the pods of `scope` have booked more than a guarantee of theirs.
    pub fn is_borrowing(&self, scope: &QuotaScope) -> bool {
        self.guaranteed.contains(&scope.namespace)
            && self.guarantees(scope).iter().any(|it| it.spent > it.cap.limit)
    }

    /// A namespace's caps and then its guarantees, as they would stand without the `absent` holders.
    pub fn standing(&self, namespace: &str, absent: &[Uid]) -> [Vec<Allowance>; 2] {
        let mut usage = self.usages.get(namespace).cloned().unwrap_or_default();
        let absent = absent.iter().filter_map(|uid| self.holder(uid));
        for (_, holder) in absent.filter(|(_, it)| it.scope.namespace == namespace) {
            usage.post(&holder.scope.scopes, &holder.charge, u128::saturating_sub);
        }
        [CAPS, GUARANTEES].map(|side| usage.allowances(None, side))
    }

    pub(crate) fn guaranteed_namespaces(&self) -> impl Iterator<Item = &str> {
        self.guaranteed.iter().map(String::as_str)
    }

    pub(crate) fn quota(&self, namespace: &str, name: &str) -> Option<&Quota> {
        self.usages.get(namespace)?.quotas.get(name)
    }

    /// A quota that is exceeded, and that `pod` counts towards.
    pub fn overdraft(&self, pod: &Uid) -> Option<OverQuota> {
        let (_, Holder { scope, charge, .. }) = self.holder(pod)?;
        self.allowances(scope).into_iter().find_map(|it| it.overdraft(charge))
    }

    /// A quota that has too little left for `charge`.
    pub fn excess(&self, scope: &QuotaScope, charge: &Charge) -> Option<OverQuota> {
        self.allowances(scope).into_iter().find_map(|it| {
            let need = it.read_charge(charge);
            (need > 0 && !it.admits(need)).then(|| it.refusal(Some(need)))
        })
    }

    /// Replaces whatever `pod` held.
    pub fn hold(&mut self, pod: &Uid, node: &str, holder: Holder) -> Option<Freed> {
        if self.node(node).and_then(|account| account.holder(pod)) == Some(&holder) {
            return None;
        }
        let freed = self.release(pod);
        self.post(&holder, u128::saturating_add);
        self.node_of.insert(pod.clone(), ArcIntern::from_ref(node));
        self.edit(node, |account| account.set_holder(pod, Some(holder)));
        freed
    }

    /// For pods that hold nothing yet. It is much quicker than one at a time.
    pub fn hold_all(&mut self, node: &str, holders: Vec<(Uid, Holder)>) {
        let name = ArcIntern::<String>::from_ref(node);
        for (pod, holder) in &holders {
            self.post(holder, u128::saturating_add);
            self.node_of.insert(pod.clone(), name.clone());
        }
        self.edit(node, |account| account.add_holders(holders));
    }

    pub fn release(&mut self, pod: &Uid) -> Option<Freed> {
        let node = self.node_of.remove(pod)?;
        let holder = self.edit(&node, |account| account.set_holder(pod, None))?;
        Some(Freed { node: node.to_string(), quota: self.post(&holder, u128::saturating_sub) })
    }

    /// Returns the holder's namespace, if it has a quota.
    fn post(&mut self, holder: &Holder, operation: fn(u128, u128) -> u128) -> Option<String> {
        let Holder { scope, charge, .. } = holder;
        self.edit_usage(&scope.namespace, |usage| {
            usage.post(&scope.scopes, charge, operation);
            (!usage.quotas.is_empty()).then(|| scope.namespace.clone())
        })
    }

    fn edit_usage<T>(&mut self, namespace: &str, change: impl FnOnce(&mut QuotaUsage) -> T) -> T {
        let usage = self.usages.entry(namespace.to_owned()).or_default();
        let result = change(usage);
        if usage.is_blank() {
            self.usages.remove(namespace);
        }
        result
    }

    fn edit<T>(&mut self, node: &str, change: impl FnOnce(&mut NodeAccount) -> T) -> T {
        let account = self.nodes.entry(node.to_owned()).or_default();
        let class = account.class();
        let result = change(account);
        self.outlook.reclassify(node, class, account);
        if account.is_blank() {
            self.nodes.remove(node);
        }
        result
    }
}
