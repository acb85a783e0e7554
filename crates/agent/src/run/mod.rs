//! The agent's one loop: observe, decide, act.

mod observe;
mod perform;

use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::node;
use aliquot_daemon::mirror;
use anyhow::Context;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::Api;
use kube::runtime::reflector::store;
use observe::Stores;
use perform::Performer;
use tokio::sync::{Mutex, mpsc};
use tokio::time::sleep_until;

use crate::context::{Agent, Options};
use crate::discovery::discoverer::Discoverer;
use crate::kubelet::{checkpoint, pod_resources, pre_start};
use crate::publish::http;
use crate::reconcile::inbox::{Inbox, Update};
use crate::reconcile::reconcile;
use crate::reconcile::state::State;

/// Runs until it fails.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let discoverer = Discoverer::new(&options.host, options.rules.config.driver_root.clone());
    let (client, discoverer) = (aliquot_daemon::connect().await?, Arc::new(Mutex::new(discoverer)));
    let agent = Arc::new(Agent { options, client: client.clone(), discoverer });
    let ((node, node_writer), (pods, pods_writer), (settings, settings_writer)) =
        (store(), store(), store());
    let (namespaces, namespaces_writer) = store();
    let (sender, updates) = mpsc::unbounded_channel();
    let (inbox, Options { node_name, settings_name, host, .. }) = (Inbox(sender), &agent.options);
    let [own_node, own_settings] =
        [node_name, settings_name].map(|it| format!("metadata.name={it}"));
    let (own_pods, changed) = (format!("spec.nodeName={node_name}"), || inbox.tell(|_| {}));
    let pods_changed = || inbox.tell(|state| state.has_pod_news = true);
    tokio::try_join!(
        mirror(Api::all(client.clone()), &own_node, node_writer, changed),
        mirror(Api::default_namespaced(client.clone()), &own_settings, settings_writer, changed),
        mirror(Api::all(client.clone()), "", namespaces_writer, || {}),
        mirror(Api::all(client), &own_pods, pods_writer, pods_changed),
        checkpoint::watch(host, changed),
        serve(&agent, Stores { node, pods, settings, namespaces }, &inbox, updates),
    )
    .map(drop)
}

async fn serve(
    agent: &Arc<Agent>,
    stores: Stores,
    inbox: &Inbox,
    mut updates: mpsc::UnboundedReceiver<Update>,
) -> anyhow::Result<()> {
    tokio::try_join!(
        stores.node.wait_until_ready(),
        stores.pods.wait_until_ready(),
        stores.settings.wait_until_ready()
    )?;
    let name = &agent.options.node_name;
    let node = stores
        .node
        .state()
        .pop()
        .with_context(|| format!("the cluster has no node {name:?}; check --node-name"))?;
    agent.discoverer.lock().await.recall(node::inventory(&node.metadata).unwrap_or_default());

    // Nothing is decided or served before the first discovery.
    let (mut state, performer) = (
        State::new(agent.options.pod.clone()),
        Performer::new(agent, inbox, stores.namespaces.clone()),
    );
    stores.observe(&agent.options, &mut state).await;
    performer.discover(state.circumstances()).await?(&mut state);
    let passes = async {
        let mut jobs = FuturesUnordered::new();
        loop {
            stores.observe(&agent.options, &mut state).await;
            let (actions, next) = reconcile(&mut state, Instant::now());
            jobs.extend(
                actions.into_iter().filter_map(|action| performer.perform(action, &mut state)),
            );
            tokio::select! {
                Some(outcome) = jobs.next() => outcome?(&mut state),
                Some(update) = updates.recv() => update(&mut state),
                () = sleep_until(next.into()) => {}
            }
            std::iter::from_fn(|| updates.try_recv().ok()).for_each(|update| update(&mut state));
        }
    };
    tokio::select! {
        ended = passes => ended,
        ended = pre_start::serve(agent.clone(), inbox.clone()) => ended,
        ended = pod_resources::serve(agent.clone(), inbox.clone()) => ended,
        ended = http::serve(agent.clone(), inbox.clone()) => ended,
    }
}
