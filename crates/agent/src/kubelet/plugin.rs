//! The device plugins, one for each resource: thin gRPC adapters over the handover.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use futures::StreamExt;
use futures::stream::{BoxStream, FuturesUnordered};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use super::proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::proto::registration_client::RegistrationClient;
use super::{PLUGIN_DIRECTORY, proto};
use crate::{Agent, handover};

const OPTIONS: proto::Options = proto::Options { pre_start_required: true };

/// Short, because a restarted kubelet fails the pods that it admits before we are back.
const KUBELET_POLL: Duration = Duration::from_millis(50);
const STREAM_DEADLINE: Duration = Duration::from_secs(10);
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

/// Starts a plugin for each resource as soon as the node has slots of it.
pub async fn serve_all(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let (mut offers, mut served, mut plugins) =
        (agent.slots.subscribe(), BTreeSet::new(), FuturesUnordered::new());
    loop {
        for (resource, slots) in offers.borrow_and_update().iter() {
            if !slots.is_empty() && served.insert(resource.clone()) {
                plugins.push(serve(agent, resource.clone()));
            }
        }
        tokio::select! {
            changed = offers.changed() => changed?,
            Some(()) = plugins.next() => {}
        }
    }
}

/// Registers again whenever the kubelet hangs up.
async fn serve(agent: &Arc<Agent>, resource: String) {
    let directory = agent.config.host.locate(PLUGIN_DIRECTORY);
    loop {
        // A starting kubelet removes every socket here, so ours is made only once it answers.
        let Ok(kubelet) = super::connect(&directory.join("kubelet.sock")).await else {
            sleep(KUBELET_POLL).await;
            continue;
        };
        if let Err(error) = serve_once(agent, &resource, &directory, kubelet).await {
            tracing::warn!(resource, "{error:#}; registering again");
            sleep(FAILURE_PAUSE).await;
        }
    }
}

async fn serve_once(
    agent: &Arc<Agent>,
    resource: &str,
    directory: &Path,
    kubelet: Channel,
) -> anyhow::Result<()> {
    let endpoint = format!("aliquot-{}.sock", resource.replace('/', "-"));
    let socket = directory.join(&endpoint);
    fs::remove_file(&socket)
        .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })?;
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("listening on {endpoint}"))?;

    let (streams, mut opened) = mpsc::unbounded_channel();
    let service = DevicePluginServer::new(Plugin {
        agent: agent.clone(),
        resource: resource.to_owned(),
        streams,
    });
    let server = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));
    let registration = async {
        let (version, resource_name) = ("v1beta1".to_owned(), resource.to_owned());
        let request =
            proto::RegisterRequest { version, endpoint, resource_name, options: Some(OPTIONS) };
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

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<proto::SlotList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<proto::Empty>) -> Reply<proto::Options> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<proto::Empty>) -> Reply<Self::ListAndWatchStream> {
        let (closes, with_the_stream) = mpsc::channel(1);
        self.streams
            .send(closes)
            .map_err(|_| Status::unavailable("this registration has ended"))?;
        let resource = self.resource.clone();
        let lists = WatchStream::new(self.agent.slots.subscribe()).map(move |mut offer| {
            let _kept_alive = &with_the_stream;
            let slots =
                offer.remove(&resource).into_iter().flatten().map(|(id, is_healthy)| proto::Slot {
                    id,
                    health: if is_healthy { "Healthy" } else { "Unhealthy" }.to_owned(),
                });
            Ok(proto::SlotList { slots: slots.collect() })
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(
        &self,
        request: Request<proto::AllocateRequest>,
    ) -> Reply<proto::AllocateReply> {
        let survey = self.agent.survey.borrow().clone();
        let fresh = |_| handover::allocation(&handover::Token::fresh(), &survey);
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
