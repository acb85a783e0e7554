//! Reads the objects that hold gangs' sizes. They are not watched, as their kinds may be installed at any time.

use aliquot_cluster::gang::GroupKind;
use aliquot_cluster::pod;
use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};

use crate::state::{GangFacts, GangQuery};

/// Those of one namespace or of all. `None` if the cluster has no such kind.
pub async fn list(
    client: &Client,
    kind: GroupKind,
    namespace: Option<&str>,
) -> anyhow::Result<Option<Vec<DynamicObject>>> {
    for resource in kind.resources() {
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        match api.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            listed => {
                return Ok(Some(
                    listed
                        .with_context(|| format!("listing {}.{}", resource.plural, resource.group))?
                        .items,
                ));
            }
        }
    }
    Ok(None)
}

pub async fn read(
    client: &Client,
    GangQuery { namespace, kinds, finished }: &GangQuery,
) -> anyhow::Result<GangFacts> {
    let mut facts = GangFacts::default();
    for &kind in kinds {
        if let Some(groups) = list(client, kind, Some(namespace)).await? {
            let sizes = groups.iter().flat_map(|it| kind.sizes(&it.name_any(), &it.data["spec"]));
            facts.sizes.insert(kind, sizes.collect());
        }
    }
    if *finished {
        let (pods, succeeded) =
            (Api::<Pod>::namespaced(client.clone(), namespace), "status.phase=Succeeded");
        let pods = pods.list_metadata(&ListParams::default().fields(succeeded)).await;
        for found in pods.context("listing the pods that have succeeded")? {
            let meta = pod::meta(&Pod { metadata: found.metadata, ..Pod::default() });
            facts.finished.extend(meta.gang.is_some().then_some(meta));
        }
    }
    Ok(facts)
}
