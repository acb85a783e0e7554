//! Puts the cluster as it stands to the scheduler's own code, to learn what the leader would decide.

use std::time::Instant;

use aliquot_cluster::gang::GroupKind;
use aliquot_cluster::pod;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_plan::{Explanation, Input};
use aliquot_scheduler::pod_groups;
use aliquot_scheduler::state::objects;
use aliquot_scheduler::state::store::SchedulerState;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::client::plain;

pub(super) async fn state(
    client: &Client,
    (snapshot, rules): (&Snapshot, &Rules),
    budgets: &[PodDisruptionBudget],
) -> anyhow::Result<SchedulerState> {
    let mut state = objects::of_snapshot(rules, snapshot, budgets, Instant::now());
    for query in state.gang_queries(Instant::now()) {
        let facts = pod_groups::read(client, &query).await;
        state.observe_gangs(
            &query,
            &facts.map_err(|error| anyhow::anyhow!("{error}: {}", plain(&*error)))?,
        );
    }
    Ok(state)
}

/// For a pod that waits with a gang, says how the gang stands in place of how the pod does.
pub async fn explain_gang(
    client: &Client,
    cluster: (&Snapshot, &Rules),
    pod: &Pod,
    it: &mut Explanation,
) -> anyhow::Result<()> {
    if pod::meta(pod).gang.is_none() || pod::node_name(pod).is_some() {
        return Ok(());
    }
    let Some((name, verdict)) = state(client, cluster, &[]).await?.explain_gang(&pod::uid(pod))
    else {
        return Ok(());
    };
    it.waiting = true;
    it.summary = match (verdict, pod::last_refusal(pod)) {
        _ if let Some(node) = pod::nomination(pod).node() => {
            format!(
                "waits with its gang {name} for other pods to end, and its room on {node} is kept"
            )
        }
        (Err(reason), _) => format!("waits with its gang {name}: {reason}"),
        (Ok(()), None) => format!("waits with its gang {name}, which fits, and is yet to be tried"),
        (Ok(()), Some(refusal)) => {
            format!(
                "waits with its gang {name}, which fits: its last attempt ended with {:?}",
                pod::own_part(refusal)
            )
        }
    };
    // What would let this one pod fit would not start the gang.
    it.remedies.clear();
    it.gang = Some(name);
    Ok(())
}

/// Adds the cluster's PriorityClasses and PodGroups. Returns what could not be read.
pub async fn add_definitions(client: &Client, input: &mut Input) -> Vec<String> {
    let mut remarks = Vec::new();
    match Api::<PriorityClass>::all(client.clone()).list(&ListParams::default()).await {
        Ok(classes) => classes.into_iter().for_each(|it| input.definitions.add_class(it)),
        Err(error) => {
            remarks.push(format!("not counted: the PriorityClasses, as {}", plain(&error)))
        }
    }
    for kind in GroupKind::ALL {
        match pod_groups::list(client, kind, None).await {
            Ok(groups) => groups.iter().flatten().for_each(|it| {
                input.definitions.add_group(
                    kind,
                    (&it.namespace().unwrap_or_default(), &it.name_any()),
                    &it.data["spec"],
                );
            }),
            Err(error) => remarks.push(format!("not counted: gangs' sizes, as {}", plain(&*error))),
        }
    }
    remarks
}
