//! `aliquot defrag`

use std::io;

use aliquot_cluster::defrag::{Goal, Move, Outcome};
use aliquot_cluster::object::abridged;
use aliquot_inspect::live::Mirror;
use aliquot_inspect::live::cordon::{self, Cordon};
use aliquot_inspect::live::defrag::{self, Desk};
use anyhow::{bail, ensure};
use clap::Args;

use super::Access;
use crate::output::{self, Format, counted};

#[derive(Args)]
pub struct Arguments {
    /// Empty this node of GPU pods, in place of starting the waiting pods
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Empty one card: its id, or with --node its name in `aliquot top`
    #[arg(long, value_name = "CARD")]
    card: Option<String>,
    /// Make the moves, and wait for them. A node or card to empty is cordoned first
    #[arg(long)]
    apply: bool,
    /// wide adds the ids of the cards
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    access: Access,
}

pub async fn run(Arguments { node, card, apply, output, access }: Arguments) -> anyhow::Result<()> {
    let mirror = access.mirror().await?;
    let snapshot = mirror.snapshot();
    let node = node.as_deref().map(|it| it.strip_prefix("node/").unwrap_or(it));
    let goal = defrag::goal(&snapshot, node, card.as_deref())?;
    let mut outcome =
        defrag::rehearse(&mirror, (&snapshot, &Mirror::rules(&snapshot)?), &goal).await?;
    let target = if let Goal::Empty { node, .. } = &goal { Some(node.as_str()) } else { None };
    let is_refused = |it: &Outcome| target.is_some() && !it.obstacles.is_empty();
    let (node, mut is_ours) = (target.unwrap_or_default(), false);
    let name =
        card.as_ref().map_or(format!("the node {node}"), |card| format!("card {card} of {node}"));
    if apply && !is_refused(&outcome) {
        is_ours = cordon(&mirror, target, card.as_deref(), true).await?;
        let answer = async { Desk::find(&mirror, &snapshot)?.order(goal.clone()).await }.await;
        if is_ours && answer.as_ref().map_or(true, is_refused) {
            cordon(&mirror, target, card.as_deref(), false).await?;
        }
        outcome = answer?;
    }
    ensure!(
        !is_refused(&outcome),
        "{name} cannot be emptied, and nothing is moved: {}",
        outcome.obstacles.join("; ")
    );
    output.show(&outcome, || print(&outcome, target.map(|_| &*name), output))?;
    if is_ours {
        let command = card.as_ref().map_or(format!("kubectl uncordon {node}"), |card| {
            format!("aliquot uncordon {node} {card}")
        });
        output::remark(&format!("{name} is cordoned, and stays so until `{command}`"));
    }
    if outcome.moves.is_empty() {
        return Ok(());
    }
    if !apply {
        output::remark("nothing was moved; --apply makes the moves");
        return Ok(());
    }
    output::remark("waiting for the moves, which go on if this is interrupted");
    let failed = Desk::find(&mirror, &snapshot)?.await_moves(&outcome.moves).await?;
    if !failed.is_empty() {
        let names: Vec<_> = failed.iter().map(|it| it.pod.to_string()).collect();
        bail!(
            "not moved, as an eviction was refused or no longer needed: {}; run this again",
            abridged(&names, 5)
        );
    }
    output::remark(&format!("moved {}", counted(outcome.moves.len(), "pod")));
    Ok(())
}

/// Returns whether anything changed.
async fn cordon(
    mirror: &Mirror,
    node: Option<&str>,
    card: Option<&str>,
    is_on: bool,
) -> anyhow::Result<bool> {
    match (node, card) {
        (None, _) => Ok(false),
        (Some(node), None) => defrag::set_unschedulable(mirror, node, is_on).await,
        (Some(node), Some(card)) => {
            cordon::set(
                &mirror.client,
                node,
                card,
                if is_on { Cordon::On(None) } else { Cordon::Off },
            )
            .await
        }
    }
}

fn print(
    Outcome { moves, starts, obstacles }: &Outcome,
    emptied: Option<&str>,
    format: Format,
) -> io::Result<()> {
    if moves.is_empty() {
        let no_need = obstacles.is_empty().then(|| "No waiting pod needs a move.".to_owned());
        let nothing =
            emptied.map(|it| format!("There is no GPU pod to move from {it}.")).or(no_need);
        output::lines(nothing)?;
    } else {
        let columns = if format == Format::Wide { 5 } else { 4 };
        let row = |it: &Move| {
            let purpose =
                starts.iter().find(|start| Some(&start.pod.uid) == it.beneficiary.as_ref());
            let cards: Vec<_> =
                it.assignment.containers.values().flatten().map(|it| it.id.0.as_str()).collect();
            let purpose = output::or_dash(purpose.map(|it| &it.pod));
            let to = if it.to == it.from { "another card".to_owned() } else { it.to.clone() };
            [it.pod.to_string(), it.from.clone(), to, purpose, cards.join(",")]
                .into_iter()
                .take(columns)
                .collect()
        };
        output::table(
            ["POD", "FROM", "TO", "FOR", "NEW CARDS"].into_iter().take(columns),
            moves.iter().map(row),
        )?;
        let goal = emptied
            .map_or(format!("start {}", counted(starts.len(), "pod")), |it| format!("empty {it}"));
        output::lines([String::new(), format!("{} to {goal}.", counted(moves.len(), "move"))])?;
    }
    output::lines(obstacles.iter().map(|it| format!("Out of reach: {it}.")))
}
