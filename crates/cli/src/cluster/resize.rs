//! `aliquot resize`

use std::time::Duration;

use aliquot_cluster::elastic::{self, RESIZE, ResizeState, ResizeStatus};
use aliquot_inspect::live;
use aliquot_model::request::resize;
use aliquot_model::{Compute, Mib, NewSize};
use anyhow::bail;
use clap::{ArgGroup, Args};

use super::Access;
use crate::output;

#[derive(Args)]
#[command(group(ArgGroup::new("size").required(true).multiple(true)))]
pub struct Arguments {
    /// Its name, or NAMESPACE/NAME
    pod: String,
    /// The container, if several have GPUs
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Of each of its cards, as in 12Gi. A bare number is MiB
    #[arg(long, group = "size", value_name = "SIZE", value_parser = resize::memory)]
    memory: Option<Mib>,
    /// From 0, which reserves none, to 100
    #[arg(long, group = "size", value_name = "PERCENT", value_parser = resize::compute)]
    compute: Option<Compute>,
    /// How long to wait for an answer
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = elastic::duration)]
    timeout: Duration,
    #[command(flatten)]
    access: Access,
}

pub async fn run(
    Arguments { pod, container, memory, compute, timeout, access }: Arguments,
) -> anyhow::Result<()> {
    let client = access.connect().await?;
    let (namespace, name) = super::named_pod(&pod, &client);
    let target = (namespace, name, container.as_deref());
    let ResizeStatus { state, reason, .. } =
        live::resize(&client, target, NewSize { memory, compute }, timeout).await?;
    match state {
        ResizeState::Done => Ok(output::lines([format!("{namespace}/{name}: {reason}")])?),
        ResizeState::Refused => bail!("{namespace}/{name} is not resized: {reason}"),
        ResizeState::Deferred | ResizeState::Applying => bail!(
            "{namespace}/{name} is not resized yet: {reason}. The request stands in {RESIZE}; to withdraw it, resize the pod to its present size"
        ),
    }
}
