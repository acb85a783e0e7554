//! The device plugins, one for each resource: thin gRPC adapters over the handover.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::{BoxStream, FuturesUnordered};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use super::proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::proto::registration_client::RegistrationClient;
use super::slots::Listing;
use super::{PLUGIN_DIRECTORY, Reply, SOCKET_PREFIX, proto};
use crate::{Agent, handover};

/// Short, because a restarted kubelet fails some of the pods that it admits before we are back.
const KUBELET_POLL: Duration = Duration::from_millis(5);
const STREAM_DEADLINE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Runs a plugin for each resource, for as long as it is offered.
pub async fn serve_all(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let (mut offers, mut served, mut plugins) =
        (agent.slots.subscribe(), BTreeSet::new(), FuturesUnordered::new());
    loop {
        for resource in offers.borrow_and_update().keys() {
            if served.insert(resource.clone()) {
                plugins.push(serve_while_offered(agent, resource.clone()));
            }
        }
        tokio::select! {
            changed = offers.changed() => changed?,
            Some(resource) = plugins.next() => drop(served.remove(&resource)),
        }
    }
}

async fn serve_while_offered(agent: &Arc<Agent>, resource: String) -> String {
    let mut offers = agent.slots.subscribe();
    tokio::select! {
        () = serve(agent, &resource) => {}
        _ = offers.wait_for(|offer| !offer.contains_key(&resource)) => {}
    }
    tracing::info!(resource, "no longer served");
    resource
}

/// Registers again whenever the kubelet hangs up.
async fn serve(agent: &Arc<Agent>, resource: &str) {
    let (directory, mut pause) = (agent.config.host.locate(PLUGIN_DIRECTORY), KUBELET_POLL);
    loop {
        // A starting kubelet removes every socket here, so ours is made only once it answers.
        let Ok(kubelet) = super::connect(&directory.join("kubelet.sock")).await else {
            sleep(KUBELET_POLL).await;
            continue;
        };
        match serve_once(agent, resource, &directory, kubelet).await {
            Ok(()) => pause = KUBELET_POLL,
            Err(error) => {
                tracing::warn!(resource, "{error:#}; registering again");
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

/// An amount is served only so that the kubelet has a plugin for it, and gives nothing.
fn options(agent: &Agent, resource: &str) -> proto::Options {
    proto::Options { pre_start_required: !agent.config.dialects.is_amount(resource) }
}

pub fn slot_list(listing: &Listing) -> proto::SlotList {
    let slot = |(id, is_healthy)| proto::Slot {
        id,
        health: if is_healthy { "Healthy" } else { "Unhealthy" }.to_owned(),
    };
    proto::SlotList { slots: listing.slots().map(slot).collect() }
}

async fn serve_once(
    agent: &Arc<Agent>,
    resource: &str,
    directory: &Path,
    kubelet: Channel,
) -> anyhow::Result<()> {
    let endpoint = format!("{SOCKET_PREFIX}{}.sock", resource.replace('/', "-"));
    let listener = super::listen(&directory.join(&endpoint))?;

    let (streams, mut opened) = mpsc::unbounded_channel();
    let service = DevicePluginServer::new(Plugin {
        agent: agent.clone(),
        resource: resource.to_owned(),
        streams,
    });
    let server = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));
    let registration = async {
        let (version, resource_name) = ("v1beta1".to_owned(), resource.to_owned());
        let options = Some(options(agent, resource));
        let request = proto::RegisterRequest { version, endpoint, resource_name, options };
        let stream = timeout(STREAM_DEADLINE, async {
            RegistrationClient::new(kubelet).register(request).await?;
            opened.recv().await.context("the server stopped")
        });
        let stream = stream.await.context("the kubelet did not ask for the slots")??;
        tracing::info!(resource, "registered with the kubelet");
        stream.closed().await;
        Ok(())
    };
    tokio::select! {
        ended = server => Ok(ended?),
        ended = registration => ended,
    }
}

struct Plugin {
    agent: Arc<Agent>,
    resource: String,
    /// Gets, for each `ListAndWatch`, a channel that closes with it.
    streams: mpsc::UnboundedSender<mpsc::Sender<()>>,
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<proto::SlotList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<proto::Empty>) -> Reply<proto::Options> {
        Ok(Response::new(options(&self.agent, &self.resource)))
    }

    async fn list_and_watch(&self, _: Request<proto::Empty>) -> Reply<Self::ListAndWatchStream> {
        let (closes, with_the_stream) = mpsc::channel(1);
        self.streams
            .send(closes)
            .map_err(|_| Status::unavailable("this registration has ended"))?;
        let (resource, mut sent) = (self.resource.clone(), None);
        // Its end is how the kubelet learns that the plugin has gone.
        let offers = WatchStream::new(self.agent.slots.subscribe());
        let listings =
            tokio_stream::StreamExt::map_while(offers, move |mut it| it.remove(&resource));
        let lists = listings.filter_map(move |listing| {
            let _kept_alive = &with_the_stream;
            let is_news = sent.replace(listing.clone()).as_ref() != Some(&listing);
            std::future::ready(is_news.then(|| Ok(slot_list(&listing))))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(
        &self,
        request: Request<proto::AllocateRequest>,
    ) -> Reply<proto::AllocateReply> {
        let survey = self.agent.survey.borrow().clone();
        let fresh = |_| match self.agent.config.dialects.is_amount(&self.resource) {
            true => proto::Allocation::default(),
            false => handover::allocation(&handover::Token::fresh(), &survey),
        };
        let containers = request.get_ref().containers.iter().map(fresh).collect();
        Ok(Response::new(proto::AllocateReply { containers }))
    }

    async fn pre_start_container(&self, request: Request<proto::SlotIds>) -> Reply<proto::Empty> {
        let slots = request.into_inner().ids.into_iter().collect();
        match handover::before_start(&self.agent, &self.resource, &slots).await {
            Ok(()) => Ok(Response::new(proto::Empty {})),
            Err(error) => {
                tracing::warn!("a container is held back: {error:#}");
                Err(Status::failed_precondition(format!("Aliquot: {error:#}")))
            }
        }
    }
}
