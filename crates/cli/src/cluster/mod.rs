//! The commands that ask a cluster, with kubectl's habits.

pub mod cordon;
pub mod dashboard;
pub mod defrag;
pub mod doctor;
pub mod drain;
pub mod explain;
mod quotas;
pub mod resize;
pub mod top;
pub mod usage;

use std::ffi::OsString;
use std::path::PathBuf;

use aliquot_inspect::inspector::Source;
use aliquot_inspect::live::{Mirror, client};
use clap::Args;
use kube::Client;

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

/// The namespace and the name, from NAME, pod/NAME or NAMESPACE/NAME.
fn named_pod<'a>(text: &'a str, client: &'a Client) -> (&'a str, &'a str) {
    match text.split_once('/') {
        None => (client.default_namespace(), text),
        Some(("pod" | "pods" | "po", name)) => (client.default_namespace(), name),
        Some(qualified) => qualified,
    }
}

impl Access {
    pub fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        client::connect(self.kubeconfig.clone(), self.context.clone(), self.namespace.clone()).await
    }

    /// With the user's namespace.
    pub async fn source(&self) -> anyhow::Result<(Source, String)> {
        let client = self.connect().await?;
        let namespace = client.default_namespace().to_owned();
        Ok((Source::open(client, &namespace).await?, namespace))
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

pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
