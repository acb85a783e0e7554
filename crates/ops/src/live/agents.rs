//! Asks the nodes themselves, through the API server's proxy.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_cluster::pod;
use aliquot_core::record::Record;
use aliquot_core::status::Status;
use axum::http::Request;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use tokio::time::{sleep, timeout};

use super::plain;
use crate::snapshot::{Snapshot, Statuses};

const AT_ONCE: usize = 64;
const PATIENCE_WITH_ONE: Duration = Duration::from_secs(3);

/// Gets each path, and returns the replies by the name that came with it.
pub(crate) async fn ask_each(
    client: &Client,
    paths: Vec<(String, String)>,
    patience: Duration,
) -> BTreeMap<String, Result<String, String>> {
    let late = || Err("no answer came in time".to_owned());
    let mut replies: BTreeMap<_, _> =
        paths.iter().map(|(name, _)| (name.clone(), late())).collect();
    let ask = |(name, path): (String, String)| async move {
        let get = async {
            let request = Request::get(path).body(Vec::new()).map_err(|error| error.to_string())?;
            client.request_text(request).await.map_err(|error| plain(&error))
        };
        (name, timeout(PATIENCE_WITH_ONE, get).await.unwrap_or_else(|_| late()))
    };
    let answers =
        stream::iter(paths).map(ask).buffer_unordered(AT_ONCE).take_until(sleep(patience));
    replies.extend(answers.collect::<Vec<_>>().await);
    replies
}

/// From each agent that is up, on the nodes that are `wanted`. `patience` is for all together.
pub async fn statuses(
    client: &Client,
    snapshot: &Snapshot,
    wanted: impl Fn(&str) -> bool,
    patience: Duration,
) -> Statuses {
    let path = |agent: &Pod| {
        let (it, container) = (pod::reference(agent), agent.spec.as_ref()?.containers.first()?);
        let port = container.ports.as_ref()?.first()?.container_port;
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}:{port}/proxy{}",
            it.namespace,
            it.name,
            Status::NAME
        );
        Some((pod::node_name(agent).filter(|it| wanted(it))?.to_owned(), path))
    };
    let paths =
        snapshot.component("agent").filter(|it| pod::is_ready(it)).filter_map(path).collect();
    let decode = |text: String| Status::decode(&text).map_err(|error| error.to_string());
    let replies = ask_each(client, paths, patience).await;
    replies.into_iter().map(|(node, reply)| (node, reply.and_then(decode))).collect()
}
