//! `aliquot dashboard`

use std::io::{IsTerminal, stdout};
use std::sync::Arc;
use std::time::Duration;

use aliquot_inspect::fleet::{Fleet, Query};
use aliquot_inspect::page;
use clap::Args;
use tokio::sync::watch;

use super::Access;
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
    let ((source, _), all) = (access.source().await?, Query::default());
    let (latest, readers) = watch::channel(Arc::new(source.fleet(&all).await?));
    let (address, server) = page::listen(port.unwrap_or(0), readers).await?;
    output::lines([&address])?;
    output::remark("the page is at that address until you press Ctrl-C");
    if !no_open && stdout().is_terminal() && open::that_detached(&address).is_err() {
        output::remark("no browser could be opened");
    }
    let refresh = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            let fleet = source.fleet(&all).await.unwrap_or_else(|cause| {
                let warnings = vec![format!("This is out of date: {cause:#}")];
                Fleet { warnings, ..Fleet::clone(&latest.borrow()) }
            });
            latest.send_replace(Arc::new(fleet));
        }
    };
    tokio::select! {
        ended = server => Ok(ended?),
        failed = refresh => failed,
    }
}
