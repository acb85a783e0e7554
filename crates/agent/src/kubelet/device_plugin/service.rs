//! The kubelet's device plugin API, for one resource.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use aliquot_devices::HostRoot;
use aliquot_model::Record;
use anyhow::Context;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use inotify::{Inotify, WatchMask};
use tokio::sync::{RwLock, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use super::shared::{SHARED_DIRECTORY, agent_socket, shared};
use super::{reply, succession};
use crate::container::Token;
use crate::kubelet::proto;
use crate::kubelet::proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use crate::kubelet::proto::registration_client::RegistrationClient;
use crate::kubelet::proto::setup::Slots;
use crate::kubelet::proto::setup::container_setup_client::ContainerSetupClient;
use crate::kubelet::slots::Offer;
use crate::kubelet::sockets::{self, PLUGIN_DIRECTORY, Reply, SOCKET_PREFIX};

/// Short, because a restarted kubelet fails some of the pods that it admits before we are back.
const KUBELET_POLL: Duration = Duration::from_millis(5);
const STREAM_DEADLINE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const AGENT_POLL: Duration = Duration::from_millis(100);
/// The kubelet gives `PreStartContainer` 30 seconds, and tries again after an error.
const AGENT_PATIENCE: Duration = Duration::from_secs(15);

pub(super) async fn serve_while_offered(plugin: &Arc<Plugin>, resource: String) -> String {
    let mut offers = plugin.offer.subscribe();
    tokio::select! {
        () = serve(plugin, &resource) => {}
        _ = offers.wait_for(|offer| !offer.resources.contains_key(&resource)) => {}
    }
    plugin.registered.send_modify(|all| _ = all.remove(&resource));
    tracing::info!(resource, "no longer served");
    resource
}

/// Registers again whenever the kubelet hangs up, or a successor has come and gone.
async fn serve(plugin: &Arc<Plugin>, resource: &str) {
    let (directory, mut pause) = (plugin.host.locate(PLUGIN_DIRECTORY), KUBELET_POLL);
    let mut has_successor = plugin.line.has_successor.subscribe();
    loop {
        _ = has_successor.wait_for(|it| !it).await;
        // A starting kubelet removes every socket here, so ours is made only once it answers.
        let Ok(kubelet) = sockets::connect(&directory.join("kubelet.sock")).await else {
            sleep(KUBELET_POLL).await;
            continue;
        };
        // A successor has sockets of its own while these are still in use.
        let endpoint = format!("{SOCKET_PREFIX}{}.sock", Token::fresh().as_str());
        let outcome = tokio::select! {
            biased;
            _ = has_successor.changed() => Ok(()),
            outcome = serve_once(plugin, resource, &endpoint, kubelet) => outcome,
        };
        _ = fs::remove_file(directory.join(endpoint));
        plugin.registered.send_modify(|all| _ = all.remove(resource));
        match outcome {
            Ok(()) => pause = KUBELET_POLL,
            Err(error) => {
                tracing::warn!(resource, "{error:#}; registering again");
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

async fn serve_once(
    plugin: &Arc<Plugin>,
    resource: &str,
    endpoint: &str,
    kubelet: Channel,
) -> anyhow::Result<()> {
    let listener = sockets::listen(&plugin.host.locate(PLUGIN_DIRECTORY).join(endpoint))?;
    let connections = UnixListenerStream::new(listener)
        .and_then(|it| std::future::ready(plugin.line.note(&it).map(|()| it)));
    let (streams, mut opened) = mpsc::unbounded_channel();
    let service = Service { plugin: plugin.clone(), resource: resource.to_owned(), streams };
    let request = proto::RegisterRequest {
        version: "v1beta1".to_owned(),
        endpoint: endpoint.to_owned(),
        resource_name: resource.to_owned(),
        options: Some(service.options()),
    };
    let registration = async {
        let stream = timeout(STREAM_DEADLINE, async {
            RegistrationClient::new(kubelet).register(request).await?;
            opened.recv().await.context("the server stopped")
        });
        let stream = stream.await.context("the kubelet did not ask for the slots")??;
        tracing::info!(resource, "registered with the kubelet");
        plugin.registered.send_modify(|all| _ = all.insert(resource.to_owned()));
        stream.closed().await;
        Ok(())
    };
    tokio::select! {
        ended = Server::builder().serve_with_incoming(DevicePluginServer::new(service), connections) => Ok(ended?),
        ended = registration => ended,
    }
}

struct Service {
    plugin: Arc<Plugin>,
    resource: String,
    /// Gets, for each `ListAndWatch`, a channel that closes with it.
    streams: mpsc::UnboundedSender<mpsc::Sender<()>>,
}

impl Service {
    /// An amount is served only so that the kubelet has a plugin for it, and gives nothing.
    fn is_amount(&self) -> bool {
        self.plugin.offer.borrow().resources.get(&self.resource).is_some_and(|it| it.is_amount())
    }

    fn options(&self) -> proto::Options {
        proto::Options { pre_start_required: !self.is_amount() }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<proto::SlotList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<proto::Empty>) -> Reply<proto::Options> {
        Ok(Response::new(self.options()))
    }

    async fn list_and_watch(&self, _: Request<proto::Empty>) -> Reply<Self::ListAndWatchStream> {
        let (closes, with_the_stream) = mpsc::channel(1);
        // Nobody waits for it if a successor has just come, and it must stay open all the same.
        _ = self.streams.send(closes);
        let (resource, mut sent) = (self.resource.clone(), None);
        // Its end is how the kubelet learns that the plugin has gone.
        let offers = WatchStream::new(self.plugin.offer.subscribe());
        let listings = tokio_stream::StreamExt::map_while(offers, move |mut it| {
            it.resources.remove(&resource)
        });
        let lists = listings.filter_map(move |listing| {
            let _kept_alive = &with_the_stream;
            let is_news = sent.replace(listing.clone()).as_ref() != Some(&listing);
            std::future::ready(is_news.then(|| Ok(listing.slot_list())))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(
        &self,
        request: Request<proto::AllocateRequest>,
    ) -> Reply<proto::AllocateReply> {
        let tripwire = self.plugin.offer.borrow().tripwire;
        let fresh = |_| match self.is_amount() {
            true => proto::Allocation::default(),
            false => reply::allocation(&Token::fresh(), tripwire),
        };
        let containers = request.get_ref().containers.iter().map(fresh).collect();
        Ok(Response::new(proto::AllocateReply { containers }))
    }

    async fn pre_start_container(&self, request: Request<proto::SlotIds>) -> Reply<proto::Empty> {
        let (_under_way, socket) =
            (self.plugin.calls.read().await, agent_socket(&self.plugin.host)?);
        let connect = async {
            loop {
                match sockets::connect(&socket).await {
                    Ok(agent) => return ContainerSetupClient::new(agent),
                    Err(_) => sleep(AGENT_POLL).await,
                }
            }
        };
        let away = "Aliquot: the node's agent is not running; the container starts once it is back";
        let mut agent =
            timeout(AGENT_PATIENCE, connect).await.map_err(|_| Status::unavailable(away))?;
        agent
            .pre_start(Slots { resource: self.resource.clone(), ids: request.into_inner().ids })
            .await?;
        Ok(Response::new(proto::Empty {}))
    }
}

pub struct Plugin {
    pub host: HostRoot,
    pub offer: watch::Sender<Offer>,
    /// The resources whose slots the kubelet has asked for.
    pub registered: watch::Sender<BTreeSet<String>>,
    pub line: succession::Line,
    /// Each call that is under way has it for reading.
    pub calls: RwLock<()>,
}

impl Plugin {
    /// What is missing or damaged changes nothing, as the agent writes it again.
    pub fn read_offer(&self) {
        let Ok(text) = fs::read_to_string(shared(&self.host, Offer::NAME)) else { return };
        match Offer::decode(&text) {
            Ok(offer) => _ = self.offer.send_if_modified(|it| std::mem::replace(it, offer) != *it),
            Err(error) => tracing::warn!("{error}"),
        }
    }

    pub async fn follow_offer(&self) -> anyhow::Result<()> {
        let inotify =
            Inotify::init().context("watching files; raise fs.inotify.max_user_instances")?;
        let watched = inotify
            .watches()
            .add(self.host.locate(SHARED_DIRECTORY), WatchMask::MOVED_TO | WatchMask::DELETE_SELF);
        watched.with_context(|| format!("watching the host's {SHARED_DIRECTORY}"))?;
        let mut events = inotify.into_event_stream([0; 1024])?;
        loop {
            self.read_offer();
            events.next().await.context("the watch ended")??;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.offer.borrow().resources.keys().all(|it| self.registered.borrow().contains(it))
    }
}
