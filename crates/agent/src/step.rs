//! Keeps the slots, the specs and the report in step with the node's pods and cards.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_cluster::pod;
use aliquot_core::report::Report;
use tokio::time::timeout;

use crate::kubelet::retirement::Retirement;
use crate::kubelet::{self, slots};
use crate::tenants::Tenants;
use crate::{Agent, handover};

const RETIREMENT_PERIOD: Duration = Duration::from_secs(2);

/// What the Node must be told of the kubelet and its pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeletFacts {
    pub report: Report,
    /// The resources whose capacity the kubelet writes itself.
    pub counted: BTreeSet<String>,
}

pub async fn keep_in_step(agent: &Agent) -> anyhow::Result<()> {
    let mut retirement = Retirement::default();
    loop {
        if let Err(error) = step(agent, &mut retirement).await {
            tracing::warn!("{error:#}");
        }
        let patience = if retirement.is_over() { Duration::MAX } else { RETIREMENT_PERIOD };
        let _ = timeout(patience, agent.handover_due.notified()).await;
    }
}

async fn step(agent: &Agent, retirement: &mut Retirement) -> anyhow::Result<()> {
    let _alone = agent.handover_lock.lock().await;
    let tenants = agent.tenants()?;
    let amounts = inherited_amounts(agent, &tenants).await;
    let (survey, now) = (agent.survey.borrow().clone(), Instant::now());
    retirement.advance(amounts, now);

    let foreign = tenants.foreign().map(|it| (&it.resource, &it.ids));
    let held = tenants.own().map(|it| (&it.resource, &it.slots)).chain(foreign);
    let footprints = tenants.footprints(&survey.gpus);
    let booked = |id: &_| footprints.iter().map(|(_, footprint)| footprint.on(id).slots).sum();
    let (inventory, amounts) = (survey.inventory(), retirement.served(now));
    let offer = slots::offer(&tenants.dialects, &inventory, held, booked, &amounts);
    let counted = tenants.checkpoint.registered.iter().chain(offer.keys()).cloned().collect();
    agent.slots.send_if_modified(|current| std::mem::replace(current, offer) != *current);

    let overbooked = handover::prepare_all(agent, &tenants, &survey);
    let report = Report {
        pod: agent.config.pod.clone(),
        inherited: tenants.inherited(&survey.gpus),
        overbooked: overbooked.as_ref().cloned().unwrap_or_default(),
        retiring: retirement.retiring(now),
    };
    let facts = Some(KubeletFacts { report, counted });
    if agent.facts.send_replace(facts.clone()) != facts {
        agent.survey_due.notify_one();
    }
    overbooked.map(drop)
}

/// The amounts that the kubelet takes for a plugin's, and whether each must still be served.
async fn inherited_amounts(agent: &Agent, tenants: &Tenants) -> BTreeMap<String, bool> {
    let Tenants { dialects, pods, checkpoint, .. } = tenants;
    let is_asked = |amount: &str| {
        pods.values().any(|pod| pod::extended_resources(pod).any(|name| name == amount))
    };
    let registered = checkpoint.registered.iter().filter(|it| dialects.is_amount(it));
    let mut amounts: BTreeMap<_, _> = registered.map(|it| (it.clone(), is_asked(it))).collect();
    let entries = checkpoint.foreign.iter().filter(|it| dialects.is_amount(&it.resource));
    let (live, ended): (Vec<_>, Vec<_>) = entries.partition(|it| pods.contains_key(&it.pod));
    amounts.extend(live.iter().map(|it| (it.resource.clone(), true)));
    if ended.iter().any(|it| amounts.get(&it.resource) != Some(&true))
        && let Err(error) = kubelet::drop_ended_entries(&agent.config.host).await
    {
        tracing::debug!("an inherited resource is served on, as the kubelet keeps it: {error:#}");
        amounts.extend(ended.iter().map(|it| (it.resource.clone(), true)));
    }
    amounts
}
