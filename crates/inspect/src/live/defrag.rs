//! Works out moves, or orders them from the leader through the chart's ConfigMap.

use std::time::{Duration, Instant};

use aliquot_cluster::defrag::{self, Answer, Goal, Move, Moves, Order, Outcome};
use aliquot_cluster::object::namespace;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::{node, pod};
use aliquot_model::Record;
use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::client::plain;
use super::{Mirror, rehearsal};

const PERIOD: Duration = Duration::from_millis(500);
/// Longer than a change of leader takes.
const ANSWER_PATIENCE: Duration = Duration::from_secs(45);
/// Clocks differ, so an order outlives the wait for it. It is taken back when that ends.
const ORDER_LIFE_SECONDS: i64 = 600;
/// The leader calls off a move that it has not begun by then.
const START_PATIENCE: Duration = Duration::from_secs(45);

/// `card` is an index or an id. With no node, the goal is to start the waiting pods.
pub fn goal(snapshot: &Snapshot, name: Option<&str>, card: Option<&str>) -> anyhow::Result<Goal> {
    let has_id = |it: &&std::sync::Arc<Node>| {
        node::inventory(&it.metadata)
            .is_ok_and(|all| all.devices.iter().any(|device| Some(&*device.id.0) == card))
    };
    let found = match (name, card) {
        (None, None) => return Ok(Goal::StartWaitingPods),
        (Some(name), _) => snapshot
            .nodes
            .iter()
            .find(|it| it.name_any() == name)
            .with_context(|| format!("there is no node {name}"))?,
        (None, Some(card)) => snapshot
            .nodes
            .iter()
            .find(has_id)
            .with_context(|| format!("no card has the id {card}; for an index, add --node"))?,
    };
    let (name, inventory) = (found.name_any(), node::inventory(&found.metadata)?);
    let meant = card.map(|it| aliquot_cluster::cordon::named(&inventory, it)).transpose();
    let meant = meant.map_err(|error| anyhow!("node {name}: {error}"))?;
    let cards: Vec<_> = meant.into_iter().flatten().map(|it| it.id.clone()).collect();
    let claims = snapshot.claims_by_node().remove(name.as_str()).unwrap_or_default();
    let is_in_the_way = |claim| {
        let held = aliquot_cluster::claim::read(claim, &inventory.devices).holder();
        cards.is_empty() || cards.iter().any(|id| held.is_on(id))
    };
    ensure!(
        !claims.into_iter().any(is_in_the_way),
        "a ResourceClaim holds a card there, and claims are not moved; drain the node"
    );
    Ok(Goal::Empty { node: name, cards })
}

/// What the leader would do. Nothing is changed.
pub async fn rehearse(
    mirror: &Mirror,
    cluster: (&Snapshot, &Rules),
    goal: &Goal,
) -> anyhow::Result<Outcome> {
    let budgets =
        Api::<PodDisruptionBudget>::all(mirror.client.clone()).list(&ListParams::default()).await;
    let budgets =
        budgets.map_err(|error| anyhow!("listing the disruption budgets: {}", plain(&error)))?;
    let mut state = rehearsal::state(&mirror.client, cluster, &budgets.items).await?;
    if let Ok(desk) = Desk::find(mirror, cluster.0) {
        state.observe_moves(desk.read().await?.unwrap_or_default(), Instant::now());
    }
    Ok(state.defrag(goal, Instant::now()))
}

/// Returns whether anything changed.
pub async fn set_unschedulable(mirror: &Mirror, name: &str, is_on: bool) -> anyhow::Result<bool> {
    let nodes = Api::<Node>::all(mirror.client.clone());
    let failed = |error: kube::Error| anyhow!("cordoning {name}: {}", plain(&error));
    let was_on =
        nodes.get(name).await.map_err(failed)?.spec.and_then(|it| it.unschedulable) == Some(true);
    let patch = Patch::Merge(json!({"spec": {"unschedulable": is_on}}));
    nodes.patch(name, &PatchParams::default(), &patch).await.map_err(failed)?;
    Ok(was_on != is_on)
}

/// The ConfigMap.
pub struct Desk<'a> {
    mirror: &'a Mirror,
    api: Api<ConfigMap>,
    name: String,
}

impl<'a> Desk<'a> {
    pub fn find(mirror: &'a Mirror, snapshot: &Snapshot) -> anyhow::Result<Self> {
        let replica = snapshot
            .component("scheduler")
            .last()
            .context("Aliquot's scheduler is not installed; run `aliquot doctor`")?;
        let api = Api::namespaced(mirror.client.clone(), &namespace(&replica.metadata));
        Ok(Self { mirror, api, name: defrag::config_map(pod::release(replica)) })
    }

    async fn read<R: Record>(&self) -> anyhow::Result<Option<R>> {
        let found = self.api.get(&self.name).await;
        Ok(defrag::record(
            &found.map_err(|error| {
                anyhow!("reading the ConfigMap {}: {}", self.name, plain(&error))
            })?,
        ))
    }

    async fn put(&self, order: Option<&Order>) -> anyhow::Result<()> {
        let patch = Patch::Merge(json!({"data": {Order::NAME: order.map(Order::encode)}}));
        let written = self.api.patch(&self.name, &PatchParams::default(), &patch).await;
        written
            .map(drop)
            .map_err(|error| anyhow!("writing the ConfigMap {}: {}", self.name, plain(&error)))
    }

    /// Returns the moves that the leader has booked.
    pub async fn order(&self, goal: Goal) -> anyhow::Result<Outcome> {
        let (id, began) = (uuid::Uuid::new_v4().to_string(), Instant::now());
        let expires = jiff::Timestamp::now().as_second() + ORDER_LIFE_SECONDS;
        self.put(Some(&Order { id: id.clone(), expires, goal })).await?;
        while began.elapsed() < ANSWER_PATIENCE {
            sleep(PERIOD).await;
            if let Some(answer) = self.read::<Answer>().await?.filter(|it| it.id == id) {
                return Ok(answer.outcome);
            }
        }
        self.put(None).await?;
        bail!("the scheduler has not answered, and the order is taken back; run `aliquot doctor`")
    }

    /// Waits until the old pods are gone and their replacements have nodes. Returns those that were called off.
    pub async fn await_moves(&self, moves: &[Move]) -> anyhow::Result<Vec<Move>> {
        let began = Instant::now();
        loop {
            sleep(PERIOD).await;
            let snapshot = self.mirror.snapshot();
            let stays = |it: &&Move| {
                snapshot.pods.iter().any(|own| {
                    pod::uid(own) == it.pod.uid && own.metadata.deletion_timestamp.is_none()
                })
            };
            let staying: Vec<_> = moves.iter().filter(stays).cloned().collect();
            let Moves { moves: under_way } = self.read().await?.unwrap_or_default();
            let is_over = under_way.iter().all(|it| moves.iter().all(|own| own.pod != it.pod));
            let is_ending = |it: &Move| {
                !staying.contains(it) && snapshot.pods.iter().any(|own| pod::uid(own) == it.pod.uid)
            };
            if is_over
                && !moves.iter().any(is_ending)
                && (staying.is_empty() || began.elapsed() > START_PATIENCE)
            {
                return Ok(staying);
            }
        }
    }
}
