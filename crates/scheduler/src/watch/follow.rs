//! One kind of object: all that exist now, and then each change.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::time::Instant;

use anyhow::bail;
use axum::http::{Request, Uri};
use futures::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Config, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

/// A client whose streamed lists are consistent reads. The watcher asks for any version at all,
/// which an API server that lags would answer without the last leader's pods.
pub fn consistent(client: &Client) -> Client {
    let inner = client.clone();
    let send = move |mut request: Request<_>| {
        let inner = inner.clone();
        if let Some(uri) = of_latest_version(request.uri()) {
            *request.uri_mut() = uri;
        }
        async move { inner.send(request).await }
    };
    Client::new(tower::service_fn(send), client.default_namespace())
}

fn of_latest_version(uri: &Uri) -> Option<Uri> {
    uri.to_string().strip_suffix("&resourceVersion=0")?.parse().ok()
}

/// Gives `observe` each object by its key, or `None` once it is gone. At the end of each full
/// list, `retain` gets the keys in it and when it began.
pub async fn follow<K, Key: Eq + Hash>(
    (api, config, lists): (Api<K>, Config, &Semaphore),
    key: impl Fn(&K) -> Key,
    observe: impl Fn(&Key, Option<&K>),
    retain: impl Fn(&HashSet<Key>, Instant),
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let watch = |config| watcher(api.clone(), config).backoff(aliquot_daemon::backoff()).boxed();
    // The API server's work for each page grows with the whole list.
    let (mut events, mut is_streamed) = (watch(config.clone().streaming_lists()), true);
    let (mut listed, mut began, mut is_first) = (HashSet::new(), Instant::now(), true);
    let kind = K::plural(&());
    loop {
        let asked = Instant::now();
        match events.next().await {
            Some(Ok(Event::Init)) => (listed, began) = (HashSet::new(), asked),
            Some(Ok(Event::InitApply(object))) => {
                let key = key(&object);
                observe(&key, Some(&object));
                listed.insert(key);
            }
            Some(Ok(Event::InitDone)) => {
                retain(&std::mem::take(&mut listed), began);
                lists.add_permits(std::mem::take(&mut is_first).into());
            }
            Some(Ok(Event::Apply(object))) => observe(&key(&object), Some(&object)),
            Some(Ok(Event::Delete(object))) => observe(&key(&object), None),
            Some(Err(error)) if is_streamed && cannot_stream(&error) => {
                tracing::debug!(%error, "{kind} are listed in pages");
                (events, is_streamed) = (watch(config.clone()), false);
            }
            Some(Err(error)) => {
                tracing::warn!(%error, "watching {kind} failed, and is tried again")
            }
            None => bail!("the watch of {kind} ended"),
        }
    }
}

/// Kubernetes 1.31 and 1.33 take the request for invalid, and any fails it with an old etcd.
fn cannot_stream(error: &watcher::Error) -> bool {
    use watcher::Error::{WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status)
        | WatchFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status)) => matches!(status.code, 422 | 500),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::http::Response;
    use k8s_openapi::api::core::v1::Node;
    use kube::ResourceExt;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// The queries until the list of one node was in, from a server that streams or answers with `refusal`.
    async fn queries(refusal: Option<u16>) -> Vec<String> {
        let (queries, lists) = (Arc::new(Mutex::new(Vec::new())), Semaphore::new(0));
        let log = queries.clone();
        let answer = move |request: Request<Body>| {
            let query = request.uri().query().unwrap().to_owned();
            let node = |metadata| json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
            let ash = node(json!({"name": "ash", "resourceVersion": "7"}));
            let end = node(
                json!({"resourceVersion": "7", "annotations": {"k8s.io/initial-events-end": "true"}}),
            );
            let answer = match (query.contains("sendInitialEvents"), refusal) {
                (true, Some(code)) => Some((
                    code,
                    json!({"kind": "Status", "status": "Failure", "code": code}).to_string(),
                )),
                (true, None) => Some((
                    200,
                    format!(
                        "{}\n{}\n",
                        json!({"type": "ADDED", "object": ash}),
                        json!({"type": "BOOKMARK", "object": end})
                    ),
                )),
                _ if query.contains("watch") => None,
                _ => Some((
                    200,
                    json!({"metadata": {"resourceVersion": "7"}, "items": [ash]}).to_string(),
                )),
            };
            log.lock().unwrap().extend(answer.as_ref().map(|_| query));
            async move {
                let Some((code, body)) = answer else { return std::future::pending().await };
                Response::builder().status(code).body(Body::from(body.into_bytes()))
            }
        };
        let api = Api::<Node>::all(consistent(&Client::new(tower::service_fn(answer), "default")));
        let retain = |listed: &HashSet<String>, _| assert_eq!(Vec::from_iter(listed), ["ash"]);
        tokio::select! {
            ended = follow((api, Config::default(), &lists), Node::name_any, |_, _| (), retain) => panic!("{ended:?}"),
            _ = lists.acquire() => queries.lock().unwrap().clone(),
        }
    }

    #[tokio::test]
    async fn a_list_is_a_consistent_read_whether_the_api_server_can_stream_it_or_not() {
        for (refusal, calls) in [(None, 1), (Some(422), 2), (Some(500), 2)] {
            let queries = queries(refusal).await;
            assert_eq!(queries.len(), calls, "{queries:?}");
            assert!(queries.iter().all(|it| !it.contains("resourceVersion=")), "{queries:?}");
        }
    }
}
