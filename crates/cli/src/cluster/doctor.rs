//! `aliquot doctor`

use std::path::PathBuf;

use aliquot_cluster::object::abridged;
use aliquot_inspect::doctor::notes::Located;
use aliquot_inspect::doctor::{Diagnosis, Evidence, Shares, diagnose};
use aliquot_inspect::fleet::Query;
use aliquot_inspect::inspector::Source;
use aliquot_inspect::live::Mirror;
use aliquot_model::Severity;
use anyhow::ensure;
use clap::Args;

use super::Access;
use crate::host::Hardware;
use crate::output::{self, Format, counted};

#[derive(Args)]
pub struct Arguments {
    /// Check this machine's driver, toolkit and runtime instead, with no cluster. Run it as root
    #[arg(long)]
    host: bool,
    #[command(flatten)]
    hardware: Hardware,
    /// The container runtime's socket on the host [default: the usual places]
    #[arg(long, value_name = "FILE", requires = "host")]
    runtime_socket: Option<PathBuf>,
    /// wide names every node
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    access: Access,
}

/// An operator's checks need no part of Aliquot to work.
async fn of_cluster(access: &Access) -> anyhow::Result<Diagnosis> {
    let mirror = match access.source().await?.0 {
        source if source.tenant().is_some() => {
            return Ok(Diagnosis::of_tenant(&source.fleet(&Query::default()).await?));
        }
        Source::Own(observer) => observer.mirror,
        Source::Inspector(_) => access.mirror().await?,
    };
    let snapshot = mirror.snapshot();
    let rules = Mirror::rules(&snapshot)?;
    Ok(diagnose(&snapshot, &rules, &Evidence::gather(&mirror, &snapshot, &rules).await))
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { host, hardware, runtime_socket, output, access } = arguments;
    let diagnosis = if host {
        let (root, socket) = (crate::host::host(&hardware.host_root)?, runtime_socket.as_deref());
        Diagnosis::of_host(
            aliquot_agent::check_host(&root, hardware.nvidia_driver_root, socket).await,
        )
    } else {
        of_cluster(&access).await?
    };
    let [problems, warnings] = [Severity::Problem, Severity::Warning].map(|it| diagnosis.count(it));
    let tally = format!("{}, {}", counted(problems, "problem"), counted(warnings, "warning"));
    output.show(&diagnosis, || {
        for Located { finding, nodes } in &diagnosis.findings {
            let on = if nodes.is_empty() {
                String::new()
            } else {
                format!(" on {}", abridged(nodes, output.most(3)))
            };
            output::lines([
                format!("{} [{}]{on}: {}", finding.severity, finding.check, finding.cause),
                format!("  Remedy: {}", finding.remedy),
                String::new(),
            ])?;
        }
        output::lines(diagnosis.shares.iter().map(|Shares { held_by, containers, nodes }| {
            let by: Vec<_> = held_by.iter().map(|it| format!("the {it}")).collect();
            let (count, nodes) =
                (counted(*containers, "container"), abridged(nodes, output.most(3)));
            format!("Held by {}: {count} on {nodes}", by.join(" and "))
        }))?;
        output::lines(diagnosis.unchecked.iter().map(|it| format!("Not checked: {it}")))?;
        output::lines((problems == 0).then_some(&tally))
    })?;
    ensure!(problems == 0, tally);
    Ok(())
}
