//! Asks the nodes themselves, through the API server's proxy.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aliquot_cluster::names::TOKEN_HEADER;
use aliquot_cluster::object::namespace;
use aliquot_cluster::pod;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_model::{LiveUsage, Record};
use axum::http::Request;
use futures::{StreamExt, stream};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use super::client::plain;
use super::mirror::Mirror;

const AT_ONCE: usize = 64;
const PATIENCE_WITH_ONE: Duration = Duration::from_secs(3);

/// The shortest that the API server gives.
const TOKEN_LIFE: Duration = Duration::from_secs(600);

/// Gets each path, and returns the replies by the name that came with it.
pub(crate) async fn ask_each(
    client: &Client,
    paths: Vec<(String, String)>,
    token: Option<&str>,
    patience: Duration,
) -> BTreeMap<String, Result<String, String>> {
    let late = || Err("no answer came in time".to_owned());
    let mut replies: BTreeMap<_, _> =
        paths.iter().map(|(name, _)| (name.clone(), late())).collect();
    let ask = |(name, path): (String, String)| async move {
        let get = async {
            let request =
                token.iter().fold(Request::get(path), |it, token| it.header(TOKEN_HEADER, *token));
            let request = request.body(Vec::new()).map_err(|error| error.to_string())?;
            client.request_text(request).await.map_err(|error| plain(&error))
        };
        (name, timeout(PATIENCE_WITH_ONE, get).await.unwrap_or_else(|_| late()))
    };
    let answers =
        stream::iter(paths).map(ask).buffer_unordered(AT_ONCE).take_until(sleep(patience));
    replies.extend(answers.collect::<Vec<_>>().await);
    replies
}

/// That of an account which may read the agents' status and nothing else, so the user's own
/// credentials never reach a node.
async fn token(mirror: &Mirror, agent: &Pod) -> Result<String, String> {
    let mut kept = mirror.token.lock().await;
    if let Some((token, _)) = kept.as_ref().filter(|(_, made)| made.elapsed() < TOKEN_LIFE / 2) {
        return Ok(token.clone());
    }
    let accounts =
        Api::<ServiceAccount>::namespaced(mirror.client.clone(), &namespace(&agent.metadata));
    let spec = TokenRequestSpec {
        expiration_seconds: TOKEN_LIFE.as_secs().try_into().ok(),
        ..Default::default()
    };
    let (name, request) =
        (format!("{}-status", pod::release(agent)), TokenRequest { spec, ..Default::default() });
    let made = timeout(
        PATIENCE_WITH_ONE,
        accounts.create_token_request(&name, &PostParams::default(), &request),
    )
    .await;
    let made = made.map_err(|_| "no token came in time")?.map_err(|error| plain(&error))?;
    Ok(kept
        .insert((made.status.ok_or("the API server gave no token")?.token, Instant::now()))
        .0
        .clone())
}

/// From each agent that is up, on the nodes that are `wanted`. `patience` is for all together.
pub async fn statuses(
    mirror: &Mirror,
    snapshot: &Snapshot,
    wanted: impl Fn(&str) -> bool,
    patience: Duration,
) -> Statuses {
    let path = |agent: &Pod| {
        let (it, container) = (pod::reference(agent), agent.spec.as_ref()?.containers.first()?);
        let port = container.ports.as_ref()?.first()?.container_port;
        let path = format!(
            "/api/v1/namespaces/{}/pods/https:{}:{port}/proxy{}",
            it.namespace,
            it.name,
            LiveUsage::NAME
        );
        Some((pod::node_name(agent).filter(|it| wanted(it))?.to_owned(), path))
    };
    let agents = || snapshot.component("agent").filter(|it| pod::is_ready(it));
    let paths: Vec<_> = agents().filter_map(path).collect();
    let Some(first) = agents().next().filter(|_| !paths.is_empty()) else { return Statuses::new() };
    let token = match token(mirror, first).await {
        Ok(token) => token,
        Err(cause) => {
            return paths.into_iter().map(|(node, _)| (node, Err(cause.clone()))).collect();
        }
    };
    let decode = |text: String| LiveUsage::decode(&text).map_err(|error| error.to_string());
    let replies = ask_each(&mirror.client, paths, Some(&token), patience).await;
    replies.into_iter().map(|(node, reply)| (node, reply.and_then(decode))).collect()
}
