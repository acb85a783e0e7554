//! Answers the device plugin, which passes the kubelet's `PreStartContainer` on.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Api;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::device_plugin::shared::agent_socket;
use super::proto::setup::container_setup_server::{ContainerSetup, ContainerSetupServer};
use super::proto::setup::{Ready, Slots};
use super::sockets::{self, Reply};
use crate::context::Agent;
use crate::reconcile::call::{Call, RuntimeCheck};
use crate::reconcile::inbox::Inbox;

pub async fn serve(agent: Arc<Agent>, inbox: Inbox) -> anyhow::Result<()> {
    let socket = agent_socket(&agent.options.host).context("making the plugin's directory")?;
    let calls = UnixListenerStream::new(sockets::listen(&socket)?);
    let served = Server::builder()
        .serve_with_incoming(ContainerSetupServer::new(Service(agent, inbox)), calls);
    served.await.context("answering the device plugin")
}

struct Service(Arc<Agent>, Inbox);

impl Service {
    async fn set_up(&self, Slots { resource, ids }: Slots) -> anyhow::Result<()> {
        let call = Call::StartContainer { resource, slots: ids.into_iter().collect() };
        let Some(RuntimeCheck { runtime, class }) = self.1.call(call).await? else { return Ok(()) };
        let classes = Api::<RuntimeClass>::all(self.0.client.clone());
        let handler = match class {
            Some(name) => Some(
                classes
                    .get(&name)
                    .await
                    .with_context(|| format!("reading the RuntimeClass {name}"))?
                    .handler,
            ),
            None => None,
        };
        runtime.handler_obstacle(handler.as_deref()).map_or(Ok(()), |why| Err(anyhow!(why)))
    }
}

#[tonic::async_trait]
impl ContainerSetup for Service {
    async fn pre_start(&self, request: Request<Slots>) -> Reply<Ready> {
        self.set_up(request.into_inner()).await.map_err(|error| {
            tracing::warn!("a container is held back: {error:#}");
            Status::failed_precondition(format!("Aliquot: {error:#}"))
        })?;
        Ok(Response::new(Ready {}))
    }
}
