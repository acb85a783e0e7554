//! `aliquot cordon` and `aliquot uncordon`

use aliquot_inspect::live::set_cordon;
use clap::Args;

use super::Access;
use crate::output;

#[derive(Args)]
pub struct Arguments {
    /// The card's node
    node: String,
    /// Its index or its id
    card: String,
    #[command(flatten)]
    access: Access,
}

pub async fn run(Arguments { node, card, access }: Arguments, is_on: bool) -> anyhow::Result<()> {
    let node = node.strip_prefix("node/").unwrap_or(&node);
    let has_changed = set_cordon(&access.connect().await?, node, &card, is_on).await?;
    let (when, state) =
        (if has_changed { "" } else { "already " }, if is_on { "cordoned" } else { "uncordoned" });
    Ok(output::lines([format!("card {card} of node/{node} {when}{state}")])?)
}
