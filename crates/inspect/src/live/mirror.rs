//! A copy of the Nodes, Pods, quotas and claims that watches keep current, so that a view which is
//! refreshed costs the API server nothing more.

use std::fmt::Debug;
use std::pin::pin;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use anyhow::anyhow;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::client::{CONNECT_PATIENCE, plain};

pub struct Mirror {
    pub client: Client,
    /// For the agents, and when it was made.
    pub(super) token: tokio::sync::Mutex<Option<(String, std::time::Instant)>>,
    nodes: Store<Node>,
    pods: Store<Pod>,
    quotas: Store<ResourceQuota>,
    claims: Option<Store<ResourceClaim>>,
    namespaces: Option<Store<Namespace>>,
}

/// Fails if the first list does. After that it tries again for ever.
async fn follow<K>(client: &Client, config: Config) -> anyhow::Result<Store<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), config).default_backoff();
    let slim = |it: &mut K| {
        if !aliquot_cluster::mobility::names_its_node(it.meta()) {
            it.meta_mut().managed_fields = None;
        }
    };
    let mut events = events.modify(slim).reflect(writer).boxed();
    let mut first_list = pin!(
        events.by_ref().take_while(|it| std::future::ready(!matches!(it, Ok(Event::InitDone))))
    );
    while let Some(event) = first_list.next().await {
        event.map_err(|error| {
            let (kind, cause) = (K::plural(&()), plain(&error));
            anyhow!(
                "listing the cluster's {kind}: {cause}; check that `kubectl get {kind} -A` works"
            )
        })?;
    }
    tokio::spawn(events.count());
    Ok(store)
}

impl Mirror {
    pub async fn start(client: Client) -> anyhow::Result<Self> {
        let (namespaces, nodes, pods, quotas, claims) = tokio::join!(
            follow(&client, Config::default()),
            follow(&client, Config::default()),
            follow(&client, Config::default().fields(aliquot_cluster::pod::NOT_ENDED)),
            follow(&client, Config::default()),
            follow(&client, Config::default()),
        );
        let (nodes, pods, quotas): (_, Store<Pod>, _) = (nodes?, pods?, quotas?);
        // A cluster with no DRA cannot list them, and with no pod that uses one they do not matter.
        let are_used =
            || pods.state().iter().any(|pod| !aliquot_cluster::claim::uses(pod).is_empty());
        let claims =
            claims.map(Some).or_else(|error| if are_used() { Err(error) } else { Ok(None) })?;
        Ok(Self {
            nodes,
            pods,
            quotas,
            claims,
            namespaces: namespaces.ok(),
            client,
            token: Default::default(),
        })
    }

    pub fn snapshot(&self) -> Snapshot {
        let claims = self.claims.as_ref().map(Store::state).unwrap_or_default();
        let mut snapshot =
            Snapshot::new(self.nodes.state(), self.pods.state(), self.quotas.state(), claims);
        snapshot.namespaces = self.namespaces.as_ref().map(Store::state).unwrap_or_default();
        snapshot
    }

    /// The installed scheduler's, so that no flag has to repeat the chart's values.
    pub fn rules(snapshot: &Snapshot) -> anyhow::Result<Rules> {
        let rules = || anyhow::Ok(Rules::new(snapshot.config()?)?);
        rules().map_err(|cause| {
            anyhow!(
                "the installed scheduler's {cause}; use the aliquot command of the chart's release"
            )
        })
    }

    /// Why the copy may be out of date. A watch can be silent about that for minutes.
    pub async fn staleness(&self) -> Option<String> {
        let (nodes, one) =
            (Api::<Node>::all(self.client.clone()), kube::api::ListParams::default().limit(1));
        let cause = match timeout(CONNECT_PATIENCE, nodes.list_metadata(&one)).await {
            Ok(answer) => plain(&answer.err()?),
            Err(_) => "it does not answer".to_owned(),
        };
        Some(format!("This may be out of date, as the API server cannot be asked: {cause}"))
    }
}
