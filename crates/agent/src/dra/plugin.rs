//! The kubelet's plugin: a thin gRPC adapter over the handover.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use aliquot_cluster::slice::{DRIVER, device_name};
use anyhow::Context;
use proto::dra_plugin_server::{DraPlugin, DraPluginServer};
use registration::registration_server::{Registration, RegistrationServer};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response};

use crate::handover::claims;
use crate::kubelet::{self, Reply};
use crate::{Agent, SURVEY_PERIOD};

#[allow(clippy::all, dead_code)]
mod proto {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

#[allow(clippy::all, dead_code)]
mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The kubelet watches it, and looks through it whenever it starts.
const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";

/// The kubelet would dial one that is left behind for ever.
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub async fn serve(agent: &Arc<Agent>) -> anyhow::Result<()> {
    // The kubelet sends the socket's escaped path as the HTTP/2 authority, where `%2F` is valid only
    // in the user part. The `@` makes the directories that part.
    let socket = Socket(agent.config.host.locate(REGISTRY).join(format!("dra@{DRIVER}.sock")));
    // The cards that are served by slots must not go down with it.
    let listener = loop {
        match kubelet::listen(&socket.0) {
            Ok(listener) => break listener,
            Err(error) => agent.slices.send_modify(|it| it.no_plugin = Some(format!("{error:#}"))),
        }
        tokio::time::sleep(SURVEY_PERIOD).await;
    };
    Server::builder()
        .add_service(RegistrationServer::new(Plugin(agent.clone())))
        .add_service(DraPluginServer::new(Plugin(agent.clone())))
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await
        .context("serving the kubelet's DRA calls")
}

struct Plugin(Arc<Agent>);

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
        self.0.slices.send_modify(|it| it.no_plugin = cause);
        Ok(Response::new(registration::Empty {}))
    }
}

/// Users read it in their pods' events.
fn told(error: anyhow::Error) -> String {
    tracing::warn!("a claim is held back: {error:#}");
    format!("Aliquot: {error:#}")
}

#[tonic::async_trait]
impl DraPlugin for Plugin {
    async fn node_prepare_resources(&self, all: Request<proto::Claims>) -> Reply<proto::Prepared> {
        let device = |(part, cdi_names): claims::Handle| proto::Device {
            requests: vec![part.request],
            pool: self.0.config.node_name.clone(),
            name: device_name(&part.grant.id),
            cdi_names,
        };
        // Together, as each may wait and the kubelet's patience is for them all.
        let prepare = |claim: proto::Claim| async move {
            let outcome = claims::prepare(&self.0, &claim.namespace, &claim.name, &claim.uid).await;
            let (devices, error) = match outcome {
                Ok(handles) => (handles.into_iter().map(device).collect(), String::new()),
                Err(error) => (Vec::new(), told(error)),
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
            let error = claims::unprepare(&self.0, &uid).await.err().map(told).unwrap_or_default();
            reply.claims.insert(uid, proto::Outcome { error });
        }
        Ok(Response::new(reply))
    }
}
