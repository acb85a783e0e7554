//! The kubelet's DRA plugin: a thin gRPC adapter.

use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::claim;
use aliquot_cluster::slice::{DRIVER, device_name};
use aliquot_model::ClaimDevice;
use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response};

use super::proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use super::proto::registration::registration_server::{Registration, RegistrationServer};
use super::proto::{dra as proto, registration};
use super::sockets::{self, Reply, Socket};
use crate::container::token::Token;
use crate::context::Agent;
use crate::reconcile::call::Call;
use crate::reconcile::inbox::Inbox;

/// In the kubelet's root. It watches it, and looks through it whenever it starts.
const REGISTRY: &str = "plugins_registry";
const RETRY_PERIOD: Duration = Duration::from_secs(5);

pub async fn serve(agent: Arc<Agent>, inbox: Inbox) -> anyhow::Result<()> {
    // The kubelet sends the socket's escaped path as the HTTP/2 authority, where `%2F` is valid only
    // in the user part. The `@` makes the directories that part.
    let socket = Socket(agent.options.kubelet().join(REGISTRY).join(format!("dra@{DRIVER}.sock")));
    // The cards that are served by slots must not go down with it.
    let listener = loop {
        match sockets::listen(&socket.0) {
            Ok(listener) => break listener,
            Err(error) => {
                inbox.tell(move |state| state.slices.no_plugin = Some(format!("{error:#}")))
            }
        }
        tokio::time::sleep(RETRY_PERIOD).await;
    };
    let plugin = Arc::new(Plugin { agent, inbox });
    Server::builder()
        .add_service(RegistrationServer::from_arc(plugin.clone()))
        .add_service(DraPluginServer::from_arc(plugin))
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await
        .context("serving the kubelet's DRA calls")
}

struct Plugin {
    agent: Arc<Agent>,
    inbox: Inbox,
}

impl Plugin {
    async fn prepare(
        &self,
        proto::Claim { namespace, name, uid }: &proto::Claim,
    ) -> anyhow::Result<Vec<proto::Device>> {
        let (token, claims) =
            (Token::of_claim(uid)?, Api::namespaced(self.agent.client.clone(), namespace));
        let claim: ResourceClaim = claims.get(name).await.context("reading the claim")?;
        ensure!(claim.metadata.uid.as_ref() == Some(uid), "the claim was replaced; delete the pod");
        let node = &self.agent.options.node_name;
        ensure!(
            claim::node(&claim) == Some(node),
            "the claim has no card of {node}; delete the pod"
        );
        // With no inventory, each device goes by its name in the slice.
        let parts = claim::read(&claim, []).parts;
        self.inbox.call(Call::PrepareClaim(token.clone(), claim.into())).await?;
        let device = |(at, part): (usize, ClaimDevice)| proto::Device {
            requests: vec![part.request],
            pool: node.clone(),
            name: device_name(&part.grant.id),
            cdi_names: vec![token.cdi_name(), token.cdi_name_of_part(at)],
        };
        Ok(parts.into_iter().enumerate().map(device).collect())
    }
}

#[tonic::async_trait]
impl Registration for Plugin {
    async fn get_info(&self, _: Request<registration::Empty>) -> Reply<registration::Identity> {
        let (kind, name, services) =
            ("DRAPlugin".into(), DRIVER.into(), vec!["v1.DRAPlugin".into()]);
        Ok(Response::new(registration::Identity { kind, name, services }))
    }

    async fn notify_registration_status(
        &self,
        verdict: Request<registration::Verdict>,
    ) -> Reply<registration::Empty> {
        let registration::Verdict { is_registered, error } = verdict.into_inner();
        tracing::info!(is_registered, "the kubelet has seen the DRA driver");
        let cause =
            (!is_registered).then(|| format!("the kubelet refuses the DRA driver: {error}"));
        self.inbox.tell(|state| state.slices.no_plugin = cause);
        Ok(Response::new(registration::Empty {}))
    }
}

/// Users read it in their pods' events.
fn for_event(error: anyhow::Error) -> String {
    tracing::warn!("a claim is held back: {error:#}");
    format!("Aliquot: {error:#}")
}

#[tonic::async_trait]
impl DraPlugin for Plugin {
    async fn node_prepare_resources(&self, all: Request<proto::Claims>) -> Reply<proto::Prepared> {
        // Together, as each may wait and the kubelet's patience is for them all.
        let prepare = |claim: proto::Claim| async move {
            let (devices, error) = match self.prepare(&claim).await {
                Ok(devices) => (devices, String::new()),
                Err(error) => (Vec::new(), for_event(error)),
            };
            (claim.uid, proto::Preparation { devices, error })
        };
        let claims = futures::future::join_all(all.into_inner().claims.into_iter().map(prepare));
        Ok(Response::new(proto::Prepared { claims: claims.await.into_iter().collect() }))
    }

    async fn node_unprepare_resources(
        &self,
        all: Request<proto::Claims>,
    ) -> Reply<proto::Unprepared> {
        let mut reply = proto::Unprepared::default();
        for proto::Claim { uid, .. } in all.into_inner().claims {
            let unprepare =
                async { self.inbox.call(Call::UnprepareClaim(Token::of_claim(&uid)?)).await };
            let error = unprepare.await.err().map(for_event).unwrap_or_default();
            reply.claims.insert(uid, proto::Outcome { error });
        }
        Ok(Response::new(reply))
    }
}
