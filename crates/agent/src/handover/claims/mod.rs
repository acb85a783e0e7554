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
use aliquot_core::record::Record;
use aliquot_devices::HostRoot;
use anyhow::{Context, ensure};
use decide::Refused;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use tokio::time::sleep;

use super::files::Files;
use super::{Token, WATCH_POLL, known_runtime, prepared_entries, until_watched};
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

pub fn prepared(host: &HostRoot) -> anyhow::Result<Vec<(Token, Allocation)>> {
    let names = host.names(RECORDS);
    let mut all = Vec::new();
    for token in names.iter().filter_map(|name| Token::parse(name.strip_suffix(".json")?)) {
        let path = record(host, &token);
        let read = || {
            anyhow::Ok(
                if_present(fs::read_to_string(&path))?
                    .map(|it| Allocation::decode(&it))
                    .transpose()?,
            )
        };
        let remedy = || {
            let file = format!("{RECORDS}/{}.json", token.as_str());
            format!(
                "no card is handed out while {file} cannot be read (end the claim's pods, or remove the file)"
            )
        };
        all.extend(read().with_context(remedy)?.map(|it| (token, it)));
    }
    Ok(all)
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

    let (survey, began) = (agent.resurvey().await?, Instant::now());
    let (host, allocation) = (&agent.config.host, claim::allocation(&claim, &survey.inventory()));
    let files = Files::new(host, known_runtime(&survey)?);
    agent.awaited.send_modify(|all| _ = all.insert(token.clone(), allocation.clone()));
    loop {
        let alone = agent.handover_lock.lock().await;
        let tenants = agent.tenants()?;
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
        sleep(WATCH_POLL).await;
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

/// The kubelet does not ask again about a claim that it takes to be prepared. This says what is
/// wrong for a pod that it has started on one.
pub(super) async fn mishap(
    agent: &Agent,
    pod: &Pod,
    claim: &Allocation,
    tenants: &Tenants,
) -> anyhow::Result<Option<String>> {
    let survey = agent.survey.borrow().clone();
    if let Err(tangle) = decide::tangle(pod, claim, tenants, &survey) {
        return Ok(Some(tangle.to_string()));
    }
    let claims = Api::<ResourceClaim>::namespaced(agent.client.clone(), &claim.namespace);
    let now = claims.get_opt(&claim.name).await.context("reading a claim")?;
    let parts = now.map(|it| claim::allocation(&it, &survey.inventory()).parts).unwrap_or_default();
    Ok((!parts.is_empty() && parts != claim.parts).then(|| {
        format!("the pod has the cards that the claim {} had for a pod that was deleted by force; delete this one too", claim.name)
    }))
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
    let others = || others.clone().filter_map(|(other, _)| files.limits(other)).collect();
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
