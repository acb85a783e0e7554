//! The connection, and the API server's errors in plain words.

use std::collections::HashSet;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;

pub const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

/// Finds the cluster as kubectl does.
pub async fn connect(
    file: Option<PathBuf>,
    context: Option<String>,
    namespace: Option<String>,
) -> anyhow::Result<Client> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    let read = async {
        anyhow::Ok(match file {
            Some(file) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => match Config::from_kubeconfig(&options).await {
                Ok(config) => config,
                Err(error) => Config::incluster().map_err(|_| error)?,
            },
        })
    };
    let mut config = read.await.map_err(|error| {
        anyhow::anyhow!("no cluster to ask: {error}; check --kubeconfig, --context or KUBECONFIG")
    })?;
    config.default_namespace = namespace.unwrap_or(config.default_namespace);
    // A person waits for the answer.
    (config.connect_timeout, config.default_retry) = (Some(CONNECT_PATIENCE), false);
    Client::try_from(config).context("setting up the connection")
}

/// The namespaces and names of the objects that a label selector picks, by the API server's own reading of it.
pub async fn selected<K>(
    client: &Client,
    selector: &str,
    namespace: Option<&str>,
) -> anyhow::Result<HashSet<(String, String)>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let (api, mut picked) = (Api::<K>::all(client.clone()), ListParams::default().labels(selector));
    picked.field_selector = namespace.map(|it| format!("metadata.namespace={it}"));
    let list = api
        .list_metadata(&picked)
        .await
        .map_err(|error| anyhow::anyhow!("--selector: {}", plain(&error)))?;
    Ok(list.iter().map(|it| (it.namespace().unwrap_or_default(), it.name_any())).collect())
}

/// The API server's own words, or else the root of the matter.
pub fn plain(error: &(dyn std::error::Error + 'static)) -> String {
    match (error.downcast_ref(), error.source()) {
        (Some(kube::Error::Api(status)), _) => status.message.clone(),
        (_, Some(source)) => plain(source),
        _ => error.to_string(),
    }
}
