//! A pod that has ResourceClaims. What it asks for and what it holds are in those.

use aliquot_model::account::claim::charged_holder;
use aliquot_model::request::constraints::BadAnnotation;
use aliquot_model::{Constraints, Device, Holder, HolderKind, QuotaScope, Request};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::allocation::{is_allocated, node, read, sole_user};
use super::request::{LeftToKubernetes, request};
use super::uses::{Entry, entries};
use crate::dialect::set::Dialects;
use crate::names::CLAIMS_PROFILE;
use crate::pod_state::PendingPod;
use crate::{pod, pod_spec};

#[derive(Clone, Debug)]
pub struct Claimant {
    /// With no claim in its request.
    pub pending: PendingPod,
    pub node: Option<String>,
    pub entries: Vec<Entry>,
    /// Each container that has claims, with the names of those entries.
    pub containers: Vec<(String, Vec<String>)>,
    /// Whether Aliquot is to allocate its claims.
    pub is_routed: bool,
    /// Such a pod holds only what its assignment says.
    pub has_limits: bool,
    pub mistake: Option<BadAnnotation>,
}

/// Why a pod's claims cannot be allocated now. Users read it in the pod's events.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unready {
    #[error("Aliquot has not heard of the pod's claims yet")]
    Unseen,
    #[error("the pod waits for its ResourceClaim {0:?} to be made")]
    Missing(String),
    #[error("the pod waits until Kubernetes has released its ResourceClaim {0:?}")]
    Released(String),
    #[error("the pod waits while another is placed with its ResourceClaim {0:?}")]
    Contested(String),
    #[error("the pod's ResourceClaims have devices of different nodes, or of another driver")]
    Apart,
    #[error(
        "Aliquot cannot allocate the pod's claims, as {0}; create the pod again, with no schedulerName"
    )]
    Left(#[from] LeftToKubernetes),
    #[error(transparent)]
    Annotation(#[from] BadAnnotation),
}

/// All that a pod's request has before its claims are added.
pub fn unclaimed_request(
    metadata: &ObjectMeta,
    spec: &PodSpec,
) -> (Request, Option<BadAnnotation>) {
    let annotations = metadata.annotations.iter().flatten().map(|(key, text)| (&**key, &**text));
    let constraints = Constraints::read(annotations, &mut Vec::new());
    let (scope, host) = (pod_spec::scope(metadata, spec), pod_spec::host(spec));
    let (mistake, constraints) = (constraints.clone().err(), constraints.unwrap_or_default());
    (Request { asks: Vec::new(), constraints, scope, host }, mistake)
}

/// For a claim that no pod carries. It counts towards the quotas of one of its users.
pub fn own_holder(claim: &ResourceClaim, user: Option<&Claimant>, devices: &[&Device]) -> Holder {
    let namespace = crate::object::namespace(&claim.metadata);
    let unused = QuotaScope { namespace, ..QuotaScope::default() };
    let scope = user.map_or(&unused, |it| &it.pending.request.scope);
    charged_holder(&read(claim, devices.iter().copied()).parts, scope, devices)
}

impl Claimant {
    /// `None` for a pod that has no claim, or has ended.
    pub fn read(dialects: &Dialects, pod: &Pod) -> Option<Self> {
        let entries = Some(entries(pod)).filter(|it| !it.is_empty() && !pod::has_ended(pod))?;
        let spec = pod.spec.as_ref()?;
        let (request, mistake) = unclaimed_request(&pod.metadata, spec);
        let with_claims = |pod_spec::Member { container, .. }| {
            let claims = container.resources.as_ref()?.claims.as_ref()?.iter();
            Some((container.name.clone(), claims.map(|it| it.name.clone()).collect()))
        };
        Some(Self {
            containers: pod_spec::members(spec).filter_map(with_claims).collect(),
            pending: pod::pending(pod, request),
            node: pod::node_name(pod).map(String::from),
            entries,
            is_routed: spec.scheduler_name.as_deref() == Some(CLAIMS_PROFILE),
            has_limits: pod::extended_resources(pod).any(|it| dialects.covers(it)),
            mistake,
        })
    }

    pub fn claims(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter_map(|it| it.claim.as_deref())
    }

    /// Whether it waits for Aliquot to find it a node.
    pub fn waits(&self) -> bool {
        self.is_routed && self.node.is_none() && !self.pending.meta.is_leaving
    }

    /// It asks for the claims that have no devices yet, and is tied to the node of the others.
    /// `find` gives a claim of its namespace.
    pub fn with_claims<'a>(
        &self,
        find: impl Fn(&str) -> Option<&'a ResourceClaim>,
    ) -> Result<PendingPod, Unready> {
        self.mistake.clone().map_or(Ok(()), Err)?;
        if self.has_limits {
            return Err(LeftToKubernetes::Limits.into());
        }
        let (mut pending, mut unmet) = (self.pending.clone(), Vec::new());
        for Entry { name: entry, claim, .. } in &self.entries {
            let name = claim.as_ref().unwrap_or(entry);
            let found =
                claim.as_deref().and_then(&find).ok_or_else(|| Unready::Missing(name.clone()))?;
            if found.metadata.deletion_timestamp.is_some() {
                return Err(Unready::Released(name.clone()));
            } else if is_allocated(found) {
                let home = node(found).ok_or(Unready::Apart)?;
                if pending.tied_to.get_or_insert_with(|| home.to_owned()) != home {
                    return Err(Unready::Apart);
                }
            } else {
                unmet.push((entry.as_str(), &found.spec));
            }
        }
        pending.request = request(pending.request, unmet)?;
        Ok(pending)
    }

    /// Whether the claim's room is this pod's own, and comes free when the pod ends.
    pub fn carries(&self, claim: &ResourceClaim) -> bool {
        !self.has_limits
            && self.node.as_deref().is_some_and(|own| node(claim) == Some(own))
            && sole_user(claim) == Some(&self.pending.meta.pod.uid.0)
    }

    /// What it holds by the claims that it carries, and what it asked for. `devices` are its node's.
    pub fn holding<'a>(
        &self,
        find: impl Fn(&str) -> Option<&'a ResourceClaim>,
        devices: &[&Device],
    ) -> Option<(Holder, Request)> {
        let found =
            self.entries.iter().filter_map(|it| Some((&*it.name, find(it.claim.as_ref()?)?)));
        let carried: Vec<_> = found.filter(|(_, claim)| self.carries(claim)).collect();
        let parts =
            carried.iter().flat_map(|(_, claim)| read(claim, devices.iter().copied()).parts);
        let (parts, own) = (Vec::from_iter(parts), &self.pending.request);
        parts.iter().find(|it| !it.is_admin)?;
        let holder = charged_holder(&parts, &own.scope, devices);
        let asked =
            request(own.clone(), carried.iter().map(|(entry, claim)| (*entry, &claim.spec)));
        let holder = Holder { kind: HolderKind::Pod, host: own.host, ..holder };
        Some((holder, asked.unwrap_or_else(|_| own.clone())))
    }
}
