//! Gets each prepared claim the cards of its allocation.
//!
//! A claim's token is its UID, so preparing it again gives the same files and the same names. Its
//! record stands from prepare to unprepare, and so outlasts a pod that was deleted by force.

mod decide;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use aliquot_cluster::{claim, pod};
use aliquot_core::dra::{Allocation, Part};
use aliquot_core::finding::{Check, Finding};
use aliquot_core::record::Record;
use aliquot_devices::HostRoot;
use anyhow::{Context, ensure};
use decide::Refused;
pub use decide::{Tangle, check_use};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use tokio::time::sleep;

use super::files::Files;
use super::{
    LINGERING_POLL, Token, known_runtime, prepared_entries, until_watched, with_lingering,
};
use crate::Agent;
use crate::state::{if_present, replace};
use crate::survey::Survey;
use crate::tenants::Tenants;

/// The kubelet gives the call 45 seconds, and after an error may not try again for a minute.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(25);

/// Unlike the agent's other files they outlast a reboot, so that a claim keeps its card through one.
const RECORDS: &str = "/var/lib/aliquot/claims";

/// A device of a claim, and the CDI names that give it to a container.
pub type Handle = (Part, Vec<String>);

fn record(host: &HostRoot, token: &Token) -> PathBuf {
    host.locate(RECORDS).join(format!("{}.json", token.as_str()))
}

/// Those whose records can be read, and the tokens of the others.
pub fn prepared(host: &HostRoot) -> (Vec<(Token, Allocation)>, Vec<Token>) {
    let (names, mut whole, mut damaged) = (host.names(RECORDS), Vec::new(), Vec::new());
    for token in names.iter().filter_map(|name| Token::parse(name.strip_suffix(".json")?)) {
        let text = if_present(fs::read_to_string(record(host, &token)));
        match text.map(|text| text.map(|it| Allocation::decode(&it))) {
            Ok(None) => {}
            Ok(Some(Ok(claim))) => whole.push((token, claim)),
            _ => damaged.push(token),
        }
    }
    (whole, damaged)
}

/// Writes each damaged record again from its claim. Meanwhile the claim is counted by the limits
/// of its running containers. Returns a finding for each that is left.
pub(super) async fn mend_records(
    agent: &Agent,
    files: &Files<'_>,
    tenants: &Tenants,
    survey: &Survey,
) -> Vec<Finding> {
    let host = &agent.config.host;
    let mend = async |token: &Token| {
        for pod in tenants.pods.values() {
            let claims = Api::<ResourceClaim>::namespaced(
                agent.client.clone(),
                &aliquot_cluster::namespace(&pod.metadata),
            );
            for name in claim::uses(pod).iter().map(|it| it.claim) {
                let Some(claim) = claims.get_opt(name).await? else { continue };
                let uid = claim.metadata.uid.as_deref().unwrap_or_default();
                if Token::of_claim(uid).is_ok_and(|it| it == *token)
                    && claim::node(&claim).is_some()
                {
                    let allocation = claim::allocation(&claim, &survey.inventory());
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
    for token in &tenants.damaged_claims {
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

pub async fn prepare(
    agent: &Agent,
    namespace: &str,
    name: &str,
    uid: &str,
) -> anyhow::Result<Vec<Handle>> {
    let (token, claims) = (Token::of_claim(uid)?, Api::namespaced(agent.client.clone(), namespace));
    let claim: ResourceClaim = claims.get(name).await.context("reading the claim")?;
    ensure!(claim.metadata.uid.as_deref() == Some(uid), "the claim was replaced; delete the pod");
    let node = &agent.config.node_name;
    ensure!(claim::node(&claim) == Some(node), "the claim has no card of {node}; delete the pod");
    let users = || claim.status.iter().flat_map(|it| it.reserved_for.iter().flatten());
    until_watched(agent, |it| users().any(|user| *user.uid == *pod::uid(it).0)).await?;

    let (survey, began) = (agent.current_survey().await?, Instant::now());
    let (host, allocation) = (&agent.config.host, claim::allocation(&claim, &survey.inventory()));
    let files = Files::new(host, known_runtime(&survey)?);
    agent.awaited.send_modify(|all| _ = all.insert(token.clone(), allocation.clone()));
    loop {
        let alone = agent.handover_lock.lock().await;
        let tenants = with_lingering(agent, &files, agent.tenants()?, &survey);
        match decide::admit(
            &token,
            &allocation,
            &tenants,
            &prepared_entries(&files, &tenants),
            &survey,
        ) {
            Err(Refused::Occupied { .. }) if began.elapsed() < PREDECESSOR_PATIENCE => drop(alone),
            verdict => {
                verdict?;
                // First, so that whatever follows is counted and is cleared up.
                replace(&record(host, &token), allocation.encode().as_bytes())?;
                write(&files, &token, &allocation, &tenants, &survey)?;
                break;
            }
        }
        sleep(LINGERING_POLL).await;
    }
    agent.survey_due.notify_one();
    let handle = |(at, part)| (part, vec![token.cdi_name(), token.cdi_name_of_part(at)]);
    Ok(allocation.parts.into_iter().enumerate().map(handle).collect())
}

/// No call comes before a claim's container restarts, so its spec is kept current all along.
pub(super) fn refresh(host: &HostRoot, files: &Files, tenants: &Tenants, survey: &Survey) {
    for (token, claim) in &tenants.claims {
        // A reboot has ended its containers, and a kubelet that was reset would never unprepare it.
        let is_over = !files.has(token) && tenants.claimants().all(|(it, ..)| it != token);
        let outcome = match is_over {
            true => fs::remove_file(record(host, token)).map_err(Into::into),
            false => write(files, token, claim, tenants, survey),
        };
        if let Err(error) = outcome {
            tracing::debug!(claim.namespace, claim.name, "not brought up to date: {error:#}");
        }
    }
}

/// Whether the claim has been allocated anew. The kubelet does not ask again about one that it
/// takes to be prepared. `None` if the API server does not say.
pub(super) async fn is_stale(agent: &Agent, claim: &Allocation) -> Option<bool> {
    let claims = Api::<ResourceClaim>::namespaced(agent.client.clone(), &claim.namespace);
    let now = claims.get_opt(&claim.name).await.ok()?;
    let inventory = agent.survey.borrow().inventory();
    let parts = now.map(|it| claim::allocation(&it, &inventory).parts).unwrap_or_default();
    Some(!parts.is_empty() && parts != claim.parts)
}

/// Writes only what has changed.
fn write(
    files: &Files,
    token: &Token,
    claim: &Allocation,
    tenants: &Tenants,
    survey: &Survey,
) -> anyhow::Result<()> {
    let others = tenants.claims.iter().filter(|(other, _)| other != token);
    let others = others.filter_map(|(other, _)| files.limits(other));
    let others = || others.clone().chain(tenants.lingering.limits.clone()).collect();
    let delivery = decide::delivery(claim, files.limits(token), others, survey)?;
    files.write(token, delivery).context("writing the claim's CDI spec")
}

pub async fn unprepare(agent: &Agent, uid: &str) -> anyhow::Result<()> {
    let (token, host) = (Token::of_claim(uid)?, &agent.config.host);
    agent.awaited.send_modify(|all| _ = all.remove(&token));
    let (_alone, survey) = (agent.handover_lock.lock().await, agent.survey.borrow().clone());
    let files = Files::new(host, known_runtime(&survey)?);
    let remove = || -> io::Result<_> {
        files.remove(&token)?;
        if_present(fs::remove_file(record(host, &token)))
    };
    remove().context("removing the claim's files")?;
    agent.survey_due.notify_one();
    Ok(())
}
