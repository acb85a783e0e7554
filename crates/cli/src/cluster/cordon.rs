//! `aliquot cordon` and `aliquot uncordon`

use aliquot_inspect::live::cordon::{self, Cordon};
use clap::Args;
use kube::Client;

use super::Access;
use crate::output;

#[derive(Args)]
pub struct Card {
    /// The card's node
    node: String,
    /// Its name in `aliquot top`, or its id
    pub card: String,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
pub struct Arguments {
    /// Why, for `aliquot top` and the page to show
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
    #[command(flatten)]
    pub target: Card,
}

fn reason(text: &str) -> Result<String, &'static str> {
    (1..=200)
        .contains(&text.trim().chars().count())
        .then(|| text.trim().to_owned())
        .ok_or("it takes 1 to 200 characters")
}

impl Card {
    pub fn node(&self) -> &str {
        self.node.strip_prefix("node/").unwrap_or(&self.node)
    }

    pub async fn set(&self, client: &Client, cordon: Cordon<'_>) -> anyhow::Result<()> {
        let (node, card) = (self.node(), &self.card);
        let when = if cordon::set(client, node, card, cordon).await? { "" } else { "already " };
        let state = if matches!(cordon, Cordon::Off) { "uncordoned" } else { "cordoned" };
        Ok(output::lines([format!("card {card} of node/{node} {when}{state}")])?)
    }
}

pub async fn run(Arguments { reason, target }: Arguments) -> anyhow::Result<()> {
    let client = target.access.connect().await?;
    target.set(&client, Cordon::On(reason.as_deref())).await?;
    match cordon::holders(&client, target.node(), &target.card).await {
        Ok(pods) => output::lines(
            pods.iter().map(|(namespace, name)| format!("  {namespace}/{name} is still on it")),
        )?,
        Err(cause) => output::remark(&format!("its pods are not listed: {cause}")),
    }
    Ok(())
}

pub async fn lift(target: Card) -> anyhow::Result<()> {
    target.set(&target.access.connect().await?, Cordon::Off).await
}
