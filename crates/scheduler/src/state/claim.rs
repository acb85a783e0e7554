//! The ResourceClaims that the state knows, and the pods that use them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::claim::{self, Claimant};
use aliquot_cluster::pod_state::PodState;
use aliquot_model::Uid;
use k8s_openapi::api::resource::v1::ResourceClaim;

/// Its namespace and its name.
pub type ClaimKey = (String, String);

#[derive(Debug, Default)]
pub struct Claims {
    pub all: HashMap<ClaimKey, Arc<ResourceClaim>>,
    /// Each with the state that it would have with no claims.
    pub claimants: HashMap<Uid, (Claimant, PodState)>,
    users: HashMap<ClaimKey, BTreeSet<Uid>>,
    /// Those that have cards of each node.
    on: HashMap<String, BTreeSet<ClaimKey>>,
    /// The pods that filter has turned away, as their claims were not ready.
    pub turned_away: HashSet<Uid>,
    /// Those that another scheduler has allocated, and that are yet to be held against a quota.
    pub unchecked: BTreeMap<ClaimKey, Allocated>,
    /// Those that we have allocated for a pod that was then not bound, and since when.
    pub stranded: BTreeMap<ClaimKey, Instant>,
    /// Those of them that may lose their devices at any moment, so that no pod may be bound by them.
    pub deallocating: HashSet<ClaimKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocated {
    JustNow,
    /// Before the state first saw it.
    Earlier,
}

pub fn uid(claim: &ResourceClaim) -> Uid {
    Uid(claim.metadata.uid.as_deref().unwrap_or_default().into())
}

pub fn keys(pod: &Claimant) -> impl Iterator<Item = ClaimKey> {
    pod.claims().map(|name| (pod.pending.meta.pod.namespace.clone(), name.to_owned()))
}

fn unlist<K: Eq + std::hash::Hash, V: Ord>(lists: &mut HashMap<K, BTreeSet<V>>, key: &K, item: &V) {
    if lists.get_mut(key).is_some_and(|list| list.remove(item) && list.is_empty()) {
        lists.remove(key);
    }
}

impl Claims {
    /// Returns what it replaces.
    pub fn set(
        &mut self,
        key: &ClaimKey,
        new: Option<Arc<ResourceClaim>>,
    ) -> Option<Arc<ResourceClaim>> {
        let old = self.all.remove(key);
        if let Some(node) = old.as_deref().and_then(claim::node) {
            unlist(&mut self.on, &node.to_owned(), key);
        }
        if let Some(node) = new.as_deref().and_then(claim::node) {
            self.on.entry(node.to_owned()).or_default().insert(key.clone());
        }
        self.all.extend(new.map(|it| (key.clone(), it)));
        old
    }

    /// Returns the claims that the pod uses, or did until now.
    pub fn set_claimant(
        &mut self,
        pod: &Uid,
        new: Option<(Claimant, PodState)>,
    ) -> BTreeSet<ClaimKey> {
        let old = self.claimants.remove(pod);
        let mut all: BTreeSet<_> = old.iter().flat_map(|it| keys(&it.0)).collect();
        all.iter().for_each(|key| unlist(&mut self.users, key, pod));
        for key in new.iter().flat_map(|it| keys(&it.0)) {
            self.users.entry(key.clone()).or_default().insert(pod.clone());
            all.insert(key);
        }
        self.claimants.extend(new.map(|it| (pod.clone(), it)));
        all
    }

    pub fn claimant(&self, pod: &Uid) -> Option<&Claimant> {
        Some(&self.claimants.get(pod)?.0)
    }

    /// One of the pod's namespace.
    pub fn find(&self, pod: &Claimant, name: &str) -> Option<&ResourceClaim> {
        Some(self.all.get(&(pod.pending.meta.pod.namespace.clone(), name.to_owned()))?)
    }

    pub fn users(&self, key: &ClaimKey) -> impl Iterator<Item = &Uid> + use<'_> {
        self.users.get(key).into_iter().flatten()
    }

    pub fn on(&self, node: &str) -> Vec<ClaimKey> {
        self.on.get(node).into_iter().flatten().cloned().collect()
    }
}
