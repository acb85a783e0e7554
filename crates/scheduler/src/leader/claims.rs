//! The leader's writes to ResourceClaims. Each names the version that it was worked out from.

use aliquot_cluster::claim::{self, FINALIZER};
use aliquot_cluster::pod_state::PodRef;
use anyhow::{Context, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::context::Scheduler;
use crate::state::claim::{ClaimKey, uid};
use crate::state::claims::ClaimWrite;

/// The pods that share a claim are bound side by side, and each adds itself.
const MOST_CONFLICTS: usize = 20;

/// Allocates the claim if that is due, and reserves it for the pod.
pub async fn serve(
    scheduler: &Scheduler,
    pod: &PodRef,
    node: &str,
    write: &ClaimWrite,
) -> anyhow::Result<()> {
    let claims = Api::namespaced(scheduler.client.clone(), &pod.namespace);
    for _ in 0..MOST_CONFLICTS {
        match attempt(&claims, pod, node, write).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.is_conflict()) =>
                {}
            outcome => {
                return outcome.with_context(|| format!("allocating the claim {}", write.name));
            }
        }
    }
    bail!("the claim {} keeps changing", write.name)
}

async fn attempt(
    claims: &Api<ResourceClaim>,
    pod: &PodRef,
    node: &str,
    ClaimWrite { name, uid: expected, allocation }: &ClaimWrite,
) -> anyhow::Result<()> {
    let (mut claim, params) = (claims.get(name).await?, PatchParams::default());
    ensure!(
        uid(&claim) == *expected && claim.metadata.deletion_timestamp.is_none(),
        "it is being deleted or deallocated"
    );
    let mut users = claim
        .status
        .as_ref()
        .and_then(|it| it.reserved_for.as_ref())
        .map_or(Vec::new(), |all| all.iter().map(|it| json!(it)).collect());
    let mut status = json!({});
    if claim::is_allocated(&claim) {
        ensure!(claim::node(&claim) == Some(node), "it has devices of another node by now");
    } else {
        status["allocation"] = allocation.clone().context("it has lost its devices")?;
    }
    if users.iter().any(|it| it["uid"] == *pod.uid.0) {
        return Ok(());
    }
    if !claim.finalizers().iter().any(|it| it == FINALIZER) {
        let all = [claim.finalizers(), &[FINALIZER.to_owned()]].concat();
        let patch =
            json!({"metadata": {"resourceVersion": claim.resource_version(), "finalizers": all}});
        claim = claims.patch(name, &params, &Patch::Merge(patch)).await?;
    }
    users.push(json!({"resource": "pods", "name": pod.name, "uid": pod.uid}));
    status["reservedFor"] = users.into();
    let patch =
        json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status});
    Ok(claims.patch_status(name, &params, &Patch::Merge(patch)).await.map(drop)?)
}

pub async fn deallocate(
    scheduler: &Scheduler,
    (namespace, name): &ClaimKey,
    version: &str,
) -> anyhow::Result<()> {
    let claims = Api::<ResourceClaim>::namespaced(scheduler.client.clone(), namespace);
    let status = json!({"allocation": null, "reservedFor": null});
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
    claims
        .patch_status(name, &PatchParams::default(), &patch)
        .await
        .map(drop)
        .context("deallocating the claim")
}
