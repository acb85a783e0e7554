//! Writes and watches the node's ResourceSlices.

use std::time::Duration;

use aliquot_cluster::slice::DRIVER;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::runtime::reflector;
use kube::{Api, Resource, ResourceExt};
use tokio::time::sleep;

use crate::context::Agent;
use crate::reconcile::inbox::Inbox;
use crate::reconcile::slices::{DIGEST, SliceDevices, digest};

/// kube-scheduler 1.34 needs placeholders, and may be one release behind the API server.
const RELEASES_WITH_PLACEHOLDERS: [&str; 2] = ["v1.34.", "v1.35."];
const API_POLL: Duration = Duration::from_secs(60);

fn own(agent: &Agent) -> (Api<ResourceSlice>, String) {
    (
        Api::all(agent.client.clone()),
        format!("spec.nodeName={},spec.driver={DRIVER}", agent.options.node_name),
    )
}

/// A cluster can be upgraded to have it.
pub async fn await_api(agent: &Agent, inbox: &Inbox) {
    let (api, fields) = own(agent);
    let listed = ListParams::default().fields(&fields);
    while matches!(api.list(&listed).await, Err(kube::Error::Api(status)) if status.is_not_found())
    {
        inbox.tell(|state| state.slices.lacks_api = true);
        sleep(API_POLL).await;
    }
}

pub async fn watch(agent: &Agent, inbox: &Inbox) -> anyhow::Result<()> {
    let (api, fields) = own(agent);
    // They do no harm, so an unknown release gets them.
    let needs_placeholders = agent.client.apiserver_version().await.map_or(true, |server| {
        RELEASES_WITH_PLACEHOLDERS.iter().any(|it| server.git_version.starts_with(it))
    });
    inbox.tell(move |it| {
        (it.slices.lacks_api, it.slices.needs_placeholders) = (false, Some(needs_placeholders))
    });
    let (store, writer) = reflector::store::<ResourceSlice>();
    let changed = || {
        let listed = store.wait_until_ready().now_or_never().map(|_| store.state());
        inbox.tell(|state| state.slices.watched = listed);
    };
    aliquot_daemon::mirror(api, &fields, writer, changed).await
}

/// Returns the slices as the API server has stored them.
pub async fn write(
    agent: &Agent,
    node: &Node,
    wanted: &SliceDevices,
) -> kube::Result<Vec<ResourceSlice>> {
    let (api, fields) = own(agent);
    let present = api.list(&ListParams::default().fields(&fields)).await?.items;
    let pool = ResourcePool {
        name: node.name_any(),
        generation: present.iter().map(|it| it.spec.pool.generation + 1).max().unwrap_or(1),
        resource_slice_count: wanted.len().try_into().unwrap_or(1),
    };
    let (mut present, mut stored, post) = (present.into_iter(), Vec::new(), PostParams::default());
    let annotation = (DIGEST.to_owned(), digest(wanted));
    for devices in wanted {
        let spec = ResourceSliceSpec {
            driver: DRIVER.to_owned(),
            node_name: Some(node.name_any()),
            pool: pool.clone(),
            devices: Some(devices.clone()),
            ..ResourceSliceSpec::default()
        };
        stored.push(match present.next() {
            Some(mut old) => {
                old.annotations_mut().extend([annotation.clone()]);
                api.replace(&old.name_any(), &post, &ResourceSlice { spec, ..old }).await?
            }
            None => {
                let metadata = ObjectMeta {
                    generate_name: Some(format!("{}-aliquot-", node.name_any())),
                    annotations: Some([annotation.clone()].into()),
                    owner_references: node.owner_ref(&()).map(|owner| vec![owner]),
                    ..ObjectMeta::default()
                };
                api.create(&post, &ResourceSlice { metadata, spec }).await?
            }
        });
    }
    for extra in present {
        api.delete(&extra.name_any(), &DeleteParams::default()).await?;
    }
    tracing::info!(slices = stored.len(), "published the ResourceSlices");
    Ok(stored)
}
