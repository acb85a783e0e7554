//! The commands that ask a cluster, with kubectl's habits.

pub mod cordon;
pub mod dashboard;
pub mod defrag;
pub mod doctor;
pub mod explain;
mod quotas;
pub mod resize;
pub mod top;

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_inspect::live::{self, Mirror, client};
use aliquot_inspect::overview::Overview;
use aliquot_inspect::page::render::Fleet;
use clap::Args;
use kube::Client;

/// For all the agents together. Those that are late are shown with no figures of use.
pub const AGENTS_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Access {
    /// The kubeconfig file [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl Access {
    pub fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        client::connect(self.kubeconfig.clone(), self.context.clone(), self.namespace.clone()).await
    }

    pub async fn mirror(&self) -> anyhow::Result<Mirror> {
        Mirror::start(self.connect().await?).await
    }
}

/// kubectl takes the flags of [`Access`] before the command too, so they are moved behind it.
pub fn command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let (flags, mut at) = (["-n", "--namespace", "--context", "--kubeconfig"], 1);
    while let Some(word) = words.get(at).and_then(|it| it.to_str())
        && let Some(flag) = flags.iter().find(|flag| word.starts_with(*flag))
    {
        at += if word == *flag { 2 } else { 1 };
    }
    words.get_mut(1..=at).into_iter().for_each(|words| words.rotate_right(1));
    words
}

/// The installed scheduler's, so that no flag has to repeat the chart's values.
pub fn rules(snapshot: &Snapshot) -> anyhow::Result<Rules> {
    let rules = || anyhow::Ok(Rules::new(snapshot.config()?)?);
    rules().map_err(|cause| {
        anyhow::anyhow!(
            "the installed scheduler's {cause}; use the aliquot command of the chart's release"
        )
    })
}

/// `narrow` cuts the overview down. Only the agents of the nodes that it leaves are asked.
pub async fn look_at_fleet(
    mirror: &Mirror,
    narrow: impl Fn(&mut Overview),
) -> anyhow::Result<Fleet> {
    let snapshot = mirror.snapshot();
    let dialects = rules(&snapshot)?.dialects;
    let look = |statuses: &Statuses| {
        let mut overview = Overview::new(&snapshot, &dialects, statuses);
        let is_bare = overview.nodes.is_empty();
        narrow(&mut overview);
        (overview, is_bare)
    };
    let shown: HashSet<_> =
        look(&Statuses::new()).0.nodes.into_iter().map(|node| node.name).collect();
    let statuses = live::statuses(mirror, &snapshot, |it| shown.contains(it), AGENTS_PATIENCE);
    let (statuses, staleness) = tokio::join!(statuses, mirror.staleness());
    let (overview, is_bare) = look(&statuses);
    let failed = statuses.iter().filter_map(|(node, it)| Some((node, it.as_ref().err()?)));
    let (silent, causes): (Vec<_>, Vec<_>) = failed.unzip();
    let unknown = causes.first().map(|cause| {
        format!("Use is not known on {}: {cause}", aliquot_cluster::object::abridged(&silent, 3))
    });
    let bare = is_bare.then(|| "No node has published a card; run `aliquot doctor`".to_owned());
    Ok(Fleet { overview, warnings: staleness.or(unknown).into_iter().chain(bare).collect() })
}

pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
