//! The ResourceClaims and their templates, and what they come to for the pods that name them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aliquot_cluster::claim::{self, Claimant, Entry};
use aliquot_model::{Device, Holder, Request, Uid};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimSpec};

use crate::node_filters::PlannedNode;
use crate::workload::{Copies, Phase, Workload};

/// A namespace and a name.
type Key = (String, String);

#[derive(Clone, Default)]
pub struct Claims {
    pub claims: BTreeMap<Key, Arc<ResourceClaim>>,
    pub templates: BTreeMap<Key, ResourceClaimSpec>,
}

/// Begins the id of a holder that is a claim, before its namespace and name.
const HOLDER: &str = "claim-";

/// The namespace and name of the claim that a holder is, if it is no pod.
pub fn of_holder(holder: &Uid) -> Option<(&str, &str)> {
    holder.0.strip_prefix(HOLDER)?.split_once('/')
}

/// Why a pod's claims cannot be planned.
struct Unplanned {
    why: String,
    /// If not, they may well be another driver's.
    has_gpus: bool,
}

fn devices<'a>(nodes: &'a BTreeMap<String, PlannedNode>, node: &str) -> Vec<&'a Device> {
    let inventory = nodes.get(node).and_then(|it| it.inventory.as_ref().ok());
    inventory.into_iter().flat_map(|it| &it.devices).collect()
}

impl Claims {
    fn find(&self, namespace: &str, name: &str) -> Option<&ResourceClaim> {
        Some(self.claims.get(&(namespace.to_owned(), name.to_owned()))?)
    }

    /// Gives each pod what its claims hold or ask for. Returns the claims that hold room, and are
    /// no one pod's, each with its node. The first `residents` get no notes.
    pub fn resolve(
        &self,
        (workloads, residents): (&mut [Arc<Workload>], usize),
        nodes: &BTreeMap<String, PlannedNode>,
        notes: &mut BTreeSet<String>,
    ) -> Vec<(Uid, String, Holder)> {
        let mut users = HashMap::<Key, Vec<Arc<Claimant>>>::new();
        for (workload, pod) in workloads.iter().filter_map(|it| Some((it, it.claimant.as_ref()?))) {
            let is_single = matches!(workload.copies, Copies::Itself | Copies::Numbered(1));
            for name in pod.claims() {
                let all = users.entry((workload.namespace.clone(), name.to_owned())).or_default();
                all.extend(std::iter::repeat_n(pod.clone(), if is_single { 1 } else { 2 }));
            }
        }
        for (at, workload) in workloads.iter_mut().enumerate() {
            let Some(pod) = workload.claimant.clone() else { continue };
            let Workload { namespace, name, request, phase, .. } = Arc::make_mut(workload);
            if let (Phase::Running { holder, .. }, Some(node)) = (&mut *phase, &pod.node) {
                if let Some(held) =
                    pod.holding(|it| self.find(namespace, it), &devices(nodes, node))
                {
                    (*holder, *request) = (Some(held.0), Ok(held.1));
                }
            } else if request.is_ok() {
                let is_shared = |claim: &String| {
                    users.get(&(namespace.clone(), claim.clone())).is_some_and(|it| it.len() > 1)
                };
                let mut mistakes = Vec::new();
                let asked = self.request(&pod, namespace, is_shared, &mut mistakes);
                let mistakes = mistakes.iter().filter(|_| at >= residents);
                notes.extend(mistakes.map(|it| format!("{name}: {it}")));
                match (asked, &pod.mistake) {
                    (Ok(_), Some(mistake)) => *request = Err(mistake.to_string()),
                    (Ok(asked), None) => *request = Ok(asked),
                    (Err(Unplanned { why, has_gpus: true }), _) if at >= residents => {
                        *request = Err(format!("its claims cannot be planned, as {why}"))
                    }
                    (Err(Unplanned { why, .. }), _) => {
                        notes.extend((at >= residents).then(|| {
                            format!("{name}: its ResourceClaims are NOT counted, as {why}")
                        }))
                    }
                }
            }
        }
        let apart = |(key, claim): (&Key, &Arc<ResourceClaim>)| {
            let (node, users) = (claim::node(claim)?, users.get(key).map_or(&[][..], |it| it));
            // Its one pod is gone, or has it in its own holding.
            if claim::sole_user(claim).is_some()
                && (users.is_empty() || users.iter().any(|it| it.carries(claim)))
            {
                return None;
            }
            let holder =
                claim::own_holder(claim, users.first().map(Arc::as_ref), &devices(nodes, node));
            Some((Uid(format!("{HOLDER}{}/{}", key.0, key.1).into()), node.to_owned(), holder))
        };
        self.claims.iter().filter_map(apart).collect()
    }

    fn request(
        &self,
        pod: &Claimant,
        namespace: &str,
        is_shared: impl Fn(&String) -> bool,
        mistakes: &mut Vec<String>,
    ) -> Result<Request, Unplanned> {
        let (mut all, mut hindrance) = (Vec::new(), None);
        for Entry { name: entry, claim, template } in &pod.entries {
            let made = claim.as_ref().and_then(|name| Some((name, self.find(namespace, name)?)));
            let spec = match (made, template) {
                (Some((name, it)), _) => {
                    if is_shared(name) || claim::is_allocated(it) {
                        hindrance =
                            Some(format!("the claim {name} is shared, or has its devices already"));
                    }
                    Ok(&it.spec)
                }
                (None, Some(name)) => (self.templates.get(&(namespace.to_owned(), name.clone())))
                    .ok_or(format!("ResourceClaimTemplate {name}")),
                (None, None) => Err(format!("ResourceClaim {}", claim.as_ref().unwrap_or(entry))),
            };
            match spec {
                Ok(spec) => all.push((entry.as_str(), spec)),
                Err(missing) => hindrance = Some(format!("the input has no {missing}")),
            }
        }
        mistakes.extend(claim::mistakes(pod, &all));
        let has_gpus = all.iter().any(|(_, spec)| !claim::wanted(spec).is_empty());
        let request = match pod.has_limits {
            true => Err(claim::LeftToKubernetes::Limits),
            false => claim::request(pod.pending.request.clone(), all),
        };
        let request = request.map_err(|why| format!("kube-scheduler allocates them: {why}"));
        hindrance.map_or(request, Err).map_err(|why| Unplanned { why, has_gpus })
    }
}
