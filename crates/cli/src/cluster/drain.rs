//! `aliquot drain`

use std::time::{Duration, Instant};

use aliquot_cluster::defrag::Outcome;
use aliquot_cluster::object::abridged;
use aliquot_inspect::live::Mirror;
use aliquot_inspect::live::cordon::{self, Cordon};
use aliquot_inspect::live::defrag::{self, Desk};
use anyhow::ensure;
use clap::Args;

use super::cordon::Card;
use crate::output;

const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Arguments {
    /// Evict the pods if they cannot all be moved. Disruption budgets still hold
    #[arg(long)]
    force: bool,
    /// How long to wait for the card to empty, once its pods have been moved or evicted
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = aliquot_cluster::elastic::duration)]
    timeout: Duration,
    #[command(flatten)]
    cordon: super::cordon::Arguments,
}

pub async fn run(
    Arguments { force, timeout, cordon: super::cordon::Arguments { reason, target } }: Arguments,
) -> anyhow::Result<()> {
    let (mirror, node, card) = (target.access.mirror().await?, target.node(), &target.card);
    let (client, holders) = (&mirror.client, || cordon::holders(&mirror.client, node, card));
    target.set(client, Cordon::On(reason.as_deref())).await?;
    let mut obstacles = Vec::new();
    if !holders().await?.is_empty() {
        obstacles =
            move_off(&mirror, &target).await.unwrap_or_else(|cause| vec![format!("{cause:#}")]);
    }
    if force {
        obstacles.clear();
        for (namespace, name) in holders().await? {
            match cordon::evict(client, &namespace, &name).await {
                Ok(()) => output::lines([format!("{namespace}/{name} evicted")])?,
                Err(cause) => obstacles.push(format!("{namespace}/{name}: {cause}")),
            }
        }
    }
    let began = Instant::now();
    while obstacles.is_empty() && began.elapsed() < timeout && !holders().await?.is_empty() {
        tokio::time::sleep(POLL).await;
    }
    let left: Vec<_> =
        holders().await?.iter().map(|(namespace, name)| format!("{namespace}/{name}")).collect();
    obstacles.extend((!force).then(|| "--force evicts them with no place to go".to_owned()));
    obstacles.insert(0, format!("the card stays cordoned, and still has {}", abridged(&left, 10)));
    ensure!(left.is_empty(), obstacles.join("; "));
    Ok(output::lines([format!("card {card} of node/{node} drained")])?)
}

/// Returns why not, if the pods are not moved.
async fn move_off(mirror: &Mirror, target: &Card) -> anyhow::Result<Vec<String>> {
    let snapshot = mirror.snapshot();
    let (goal, desk) = (
        defrag::goal(&snapshot, Some(target.node()), Some(&target.card))?,
        Desk::find(mirror, &snapshot)?,
    );
    let Outcome { moves, mut obstacles, .. } = desk.order(goal).await?;
    if obstacles.is_empty() {
        let failed = desk.await_moves(&moves).await?;
        output::lines(
            moves
                .iter()
                .filter(|it| !failed.contains(it))
                .map(|it| format!("{} moved to a card of {}", it.pod, it.to)),
        )?;
        obstacles.extend(failed.iter().map(|it| format!("the eviction of {} was refused", it.pod)));
    }
    Ok(obstacles)
}
