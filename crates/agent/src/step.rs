//! Keeps the slots, the specs and the report in step with the node's pods and cards.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_cluster::{node, pod};
use aliquot_core::report::Report;
use tokio::time::timeout;

use crate::kubelet::retirement::Retirement;
use crate::kubelet::{self, slots};
use crate::tenants::Tenants;
use crate::{Agent, SURVEY_PERIOD, handover, plugin, publish};

const RETRY_PERIOD: Duration = Duration::from_secs(1);
const NO_PLUGIN: &str = "its device plugin is not registered with the kubelet";

/// What the Node must be told of the kubelet and its pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeletFacts {
    pub report: Report,
    /// The resources whose capacity the kubelet writes itself.
    pub counted: BTreeSet<String>,
}

pub async fn keep_in_step(agent: &Agent) -> anyhow::Result<()> {
    let (mut retirement, mut mended) = (Retirement::default(), None::<Instant>);
    loop {
        let mends = mended.is_none_or(|it| it.elapsed() >= SURVEY_PERIOD);
        mended = if mends { Some(Instant::now()) } else { mended };
        let facts =
            step(agent, &mut retirement, mends).await.unwrap_or_else(|error| stuck(agent, &error));
        let is_settled = facts.report.stuck.is_none() && retirement.is_over();
        let facts = Some(facts);
        if agent.facts.send_replace(facts.clone()) != facts {
            facts
                .iter()
                .flat_map(|it| &it.report.stuck)
                .for_each(|cause| tracing::warn!("{cause}; trying again"));
            agent.survey_due.notify_one();
        }
        let patience = if is_settled { SURVEY_PERIOD } else { RETRY_PERIOD };
        if timeout(patience, agent.handover_due.notified()).await.is_ok() {
            agent.inspection_due.notify_one();
        }
    }
}

/// What the Node says already, and that it must get no pods.
fn stuck(agent: &Agent, error: &anyhow::Error) -> KubeletFacts {
    let node = agent.node().unwrap_or_default();
    let (pod, stuck) = (agent.config.pod.clone(), Some(format!("{error:#}")));
    let report = Report { pod, stuck, ..node::report(&node.metadata).unwrap_or_default() };
    KubeletFacts { report, counted: publish::capacity(&node).map(|it| it.0.to_owned()).collect() }
}

async fn step(
    agent: &Agent,
    retirement: &mut Retirement,
    mends: bool,
) -> anyhow::Result<KubeletFacts> {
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
    let resources = slots::offer(&tenants.dialects, &inventory, held, booked, &amounts);
    let counted = tenants.checkpoint.registered.iter().chain(resources.keys()).cloned().collect();
    let tripwire = survey.runtime.as_ref().is_none_or(|runtime| runtime.is_containerd);
    let (host, offer) = (&agent.config.host, slots::Offer { tripwire, resources });
    plugin::store(host, &offer)?;

    let inherited = tenants.inherited(&survey.gpus);
    let overbooked = handover::prepare_all(agent, tenants, &survey, mends)?;
    let is_served = offer.resources.is_empty() || plugin::is_registered(host).await;
    let (pod, stuck) = (agent.config.pod.clone(), (!is_served).then(|| NO_PLUGIN.to_owned()));
    let report = Report { pod, inherited, overbooked, retiring: retirement.retiring(now), stuck };
    Ok(KubeletFacts { report, counted })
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
