//! Checks the prepared claims against the API server's.

use std::fs;

use aliquot_cluster::claim;
use aliquot_devices::files::replace;
use aliquot_model::{Check, Claim, Finding, Record};
use anyhow::ensure;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;

use crate::container::Token;
use crate::container::claim_records::{RECORDS, record};
use crate::container::files::Files;
use crate::context::Agent;
use crate::discovery::hardware::Hardware;
use crate::node_pods::NodePods;

/// Writes each damaged record again from its claim. Meanwhile the claim is counted by the limits
/// of its running containers. Returns a finding for each that is left.
pub(super) async fn mend_records(
    agent: &Agent,
    files: &Files<'_>,
    node_pods: &NodePods,
    hardware: &Hardware,
) -> Vec<Finding> {
    let host = &agent.options.host;
    let mend = async |token: &Token| {
        for pod in node_pods.pods.values() {
            let claims = Api::<ResourceClaim>::namespaced(
                agent.client.clone(),
                &aliquot_cluster::object::namespace(&pod.metadata),
            );
            for name in claim::uses(pod).iter().map(|it| it.claim) {
                let Some(claim) = claims.get_opt(name).await? else { continue };
                let uid = claim.metadata.uid.as_deref().unwrap_or_default();
                if Token::of_claim(uid).is_ok_and(|it| it == *token)
                    && claim::node(&claim).is_some()
                {
                    let allocation = claim::read(&claim, &hardware.inventory().devices);
                    return anyhow::Ok(replace(
                        &record(host, token),
                        allocation.encode().as_bytes(),
                    )?);
                }
            }
        }
        ensure!(!files.has(token), "no pod uses its claim");
        Ok(fs::remove_file(record(host, token))?)
    };
    let mut findings = Vec::new();
    for token in &node_pods.damaged_claims {
        if let Err(error) = mend(token).await {
            let cause = format!(
                "{RECORDS}/{}.json is damaged, and is not written again: {error:#}",
                token.as_str()
            );
            findings.push(
                Check::Record.warning(cause, "once the claim's pods have ended, remove the file"),
            );
        }
    }
    findings
}

/// Whether the claim has been allocated anew. The kubelet does not ask again about one that it
/// takes to be prepared. `None` if the API server does not say.
pub(super) async fn is_stale(agent: &Agent, claim: &Claim, hardware: &Hardware) -> Option<bool> {
    let claims = Api::<ResourceClaim>::namespaced(agent.client.clone(), &claim.namespace);
    let now = claims.get_opt(&claim.name).await.ok()?;
    let inventory = hardware.inventory();
    let parts = now.map(|it| claim::read(&it, &inventory.devices).parts).unwrap_or_default();
    Some(!parts.is_empty() && parts != claim.parts)
}
