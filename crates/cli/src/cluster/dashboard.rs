//! `aliquot dashboard`

use std::io::{IsTerminal, stdout};
use std::sync::Arc;
use std::time::Duration;

use aliquot_inspect::page;
use clap::Args;
use tokio::sync::watch;

use super::{Access, look_at_fleet};
use crate::output;

const REFRESH: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Arguments {
    /// The port, on loopback [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the address, and open no browser
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn run(Arguments { port, no_open, access }: Arguments) -> anyhow::Result<()> {
    let mirror = access.mirror().await?;
    let (latest, readers) = watch::channel(Arc::new(look_at_fleet(&mirror, |_| ()).await?));
    let (address, server) = page::listen(port.unwrap_or(0), readers).await?;
    output::lines([&address])?;
    output::remark("the page is at that address until you press Ctrl-C");
    if !no_open && stdout().is_terminal() && open::that_detached(&address).is_err() {
        output::remark("no browser could be opened");
    }
    let refresh = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            latest.send_replace(Arc::new(look_at_fleet(&mirror, |_| ()).await?));
        }
    };
    tokio::select! {
        ended = server => Ok(ended?),
        failed = refresh => failed,
    }
}
