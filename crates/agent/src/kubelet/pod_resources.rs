//! The kubelet's pod resources API again, with the cards' own ids where the kubelet has slots.
//!
//! NVIDIA's DCGM exporter takes its pod labels from such a socket.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use aliquot_cluster::pod_state::PodRef;
use aliquot_cluster::view::NodeView;
use aliquot_cluster::{pod, pod_spec};
use aliquot_model::{Role, Vendor};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::proto::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use super::proto::pod_resources::{Container, Devices, Empty, Listing, Pod};
use super::sockets::{self, Reply, Socket};
use crate::context::Agent;
use crate::node_pods::NodePods;
use crate::reconcile::inbox::Inbox;

/// In the kubelet's root, where monitors mount the whole directory.
const SOCKET: &str = "pod-resources/aliquot.sock";

pub async fn serve(agent: Arc<Agent>, inbox: Inbox) -> anyhow::Result<()> {
    let socket = Socket(agent.options.kubelet().join(SOCKET));
    match sockets::listen(&socket.0) {
        Ok(listener) => {
            let service = PodResourcesListerServer::new(Service(inbox));
            Ok(Server::builder()
                .serve_with_incoming(service, UnixListenerStream::new(listener))
                .await?)
        }
        Err(error) => {
            tracing::warn!("{error:#}; DCGM's exporter will have no pod labels");
            pending().await
        }
    }
}

struct Service(Inbox);

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(&self, _: Request<Empty>) -> Reply<Listing> {
        let latest = self
            .0
            .ask(|it| (it.observed.node.clone(), it.observed.node_pods.clone(), it.live_usage()));
        let (node, node_pods, usage) =
            latest.await.ok_or(Status::unavailable("the agent is stopping"))?;
        Ok(Response::new(listing(&node_pods.view(&node, &usage), &node_pods)))
    }
}

/// As NVIDIA's own plugin would name the cards, in whichever dialect the pods asked for them.
fn listing(view: &NodeView, node_pods: &NodePods) -> Listing {
    let mut held = BTreeMap::<_, Vec<String>>::new();
    for card in view.cards.iter().filter(|card| card.vendor == Vendor::Nvidia) {
        let users = card.pods.iter().flat_map(|pod| pod.containers.iter().map(move |it| (pod, it)));
        for (at, (pod, container)) in users.enumerate() {
            let is_whole = container.booked.memory >= card.memory;
            let id = if is_whole { card.uuid.0.clone() } else { format!("{}::{at}", card.uuid) };
            let own = held.entry((&*pod.namespace, &*pod.name, &*container.name)).or_default();
            own.extend(container.instances.is_empty().then_some(id));
            own.extend(
                container.instances.iter().filter_map(|it| Some(it.uuid.as_ref()?.0.clone())),
            );
        }
    }
    let pods = node_pods.pods.values().filter_map(|own| {
        let PodRef { namespace, name, .. } = pod::reference(own);
        // The kubelet too leaves out the init containers that run to their end.
        let members = pod_spec::members(own.spec.as_ref()?).filter(|it| it.role != Role::Init);
        let containers = members.filter_map(|pod_spec::Member { container, .. }| {
            let ids = held.get(&(&*namespace, &*name, &*container.name))?.clone();
            let devices = vec![Devices { resource: "nvidia.com/gpu".into(), ids }];
            Some(Container { name: container.name.clone(), devices })
        });
        let containers: Vec<_> = containers.collect();
        (!containers.is_empty()).then_some(Pod { name, namespace, containers })
    });
    Listing { pods: pods.collect() }
}
