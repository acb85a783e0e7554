//! Where a labeller's labels go. Each is written only when it differs.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aliquot_devices::files;
use aliquot_model::{Inventory, Record};
use anyhow::{Context, ensure};
use futures::StreamExt;
use futures::stream::{self, LocalBoxStream};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use crate::labels::neutral;
use crate::labels::set::Labels;

#[derive(Clone, Debug)]
pub struct Cluster {
    /// In-cluster, or by `KUBECONFIG`, if there is none.
    pub kubeconfig: Option<PathBuf>,
    /// Why there is no name, if there is none.
    pub node_name: Result<String, &'static str>,
}

#[derive(Clone, Debug)]
pub enum Sink {
    Stdout,
    /// For Node Feature Discovery's local source.
    File(PathBuf),
    /// For Node Feature Discovery's API. The pod's DaemonSet comes to own the object.
    NodeFeature {
        cluster: Cluster,
        namespace: String,
        pod_name: Option<String>,
    },
    /// By update, because AMD's role for its labeller does not allow patch.
    Node {
        cluster: Cluster,
        owns: fn(&str) -> bool,
    },
}

pub struct Outlet {
    sink: Sink,
    /// Its API, and the object as it would be made anew.
    object: Option<(Api<DynamicObject>, DynamicObject)>,
    /// Yields when someone else may have changed our labels.
    pub changes: LocalBoxStream<'static, ()>,
}

impl Cluster {
    async fn connect(&self) -> anyhow::Result<(Client, &str)> {
        let name = self.node_name.as_deref().map_err(|why| anyhow::anyhow!(*why))?;
        let config = match &self.kubeconfig {
            Some(file) => {
                kube::Config::from_custom_kubeconfig(
                    Kubeconfig::read_from(file)?,
                    &KubeConfigOptions::default(),
                )
                .await?
            }
            None => kube::Config::infer()
                .await
                .context("connecting to Kubernetes; --dry-run needs no cluster")?,
        };
        Ok((config.try_into()?, name))
    }
}

impl Sink {
    pub(super) async fn open(&self) -> anyhow::Result<Outlet> {
        let mut outlet =
            Outlet { sink: self.clone(), object: None, changes: stream::pending().boxed_local() };
        match self {
            Self::Stdout | Self::File(_) => {}
            Self::Node { cluster, .. } => {
                let (client, name) = cluster.connect().await?;
                // Untyped, so that an update keeps the fields of a newer Kubernetes.
                let kind = ApiResource::erase::<Node>(&());
                let api = Api::all_with(client, &kind);
                let own = watcher::Config::default().fields(&format!("metadata.name={name}"));
                outlet.changes =
                    watcher(api.clone(), own).default_backoff().map(drop).boxed_local();
                outlet.object = Some((api, DynamicObject::new(name, &kind)));
            }
            Self::NodeFeature { cluster, namespace, pod_name } => {
                let (client, node) = cluster.connect().await?;
                let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
                    "nfd.k8s-sigs.io",
                    "v1alpha1",
                    "NodeFeature",
                ));
                let mut object = DynamicObject::new(&format!("nvidia-features-for-{node}"), &kind);
                object.labels_mut().insert("nfd.node.kubernetes.io/node-name".into(), node.into());
                if let Some(name) = pod_name {
                    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get(name).await;
                    let pod = pod.inspect_err(
                        |error| tracing::warn!(%error, "the NodeFeature will have no owner"),
                    );
                    object.metadata.owner_references = pod.ok().as_ref().and_then(owners);
                }
                outlet.object = Some((Api::namespaced_with(client, namespace, &kind), object));
            }
        }
        Ok(outlet)
    }

    pub(super) fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    pub(super) fn remove_file(&self) {
        if let Some(Err(error)) = self.file().map(fs::remove_file) {
            tracing::warn!(%error, "the label file was not removed");
        }
    }
}

fn owners(pod: &Pod) -> Option<Vec<OwnerReference>> {
    let set = pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet")?;
    // Blocking its deletion would take a right that GPU Feature Discovery's role lacks.
    Some(vec![OwnerReference { block_owner_deletion: None, ..set.clone() }, pod.owner_ref(&())?])
}

impl Outlet {
    pub async fn write(&self, labels: &Labels) -> anyhow::Result<()> {
        let text = || labels.lines().iter().map(|line| format!("{line}\n")).collect::<String>();
        let Some((api, template)) = &self.object else {
            return match self.sink.file() {
                Some(path) => files::replace(path, text().as_bytes())
                    .with_context(|| format!("writing {}", path.display())),
                None => Ok(io::stdout().write_all(text().as_bytes())?),
            };
        };
        let (name, kind) = (template.name_any(), template.types.as_ref().map_or("", |it| &it.kind));
        let update = async {
            let stored = api.get_opt(&name).await?;
            let mut wanted = stored.clone().unwrap_or_else(|| template.clone());
            if let Sink::Node { owns, .. } = self.sink {
                ensure!(stored.is_some(), "the cluster has no such node");
                // Where an agent runs, Aliquot's own labels are its to write.
                let has_agent = wanted.annotations().contains_key(Inventory::NAME);
                let is_ours = |key: &str| owns(key) && !(has_agent && neutral::owns(key));
                wanted.labels_mut().retain(|key, _| !is_ours(key));
                wanted
                    .labels_mut()
                    .extend(labels.map.clone().into_iter().filter(|(key, _)| is_ours(key)));
            } else {
                wanted.metadata.labels.clone_from(&template.metadata.labels);
                wanted.metadata.owner_references.clone_from(&template.metadata.owner_references);
                wanted.data["spec"]["labels"] = json!(labels.map);
                if stored.is_none() {
                    wanted.data["spec"]["features"] =
                        json!({"flags": {}, "attributes": {}, "instances": {}});
                }
            }
            match stored {
                Some(stored) if stored == wanted => {}
                Some(_) => _ = api.replace(&name, &PostParams::default(), &wanted).await?,
                None => _ = api.create(&PostParams::default(), &wanted).await?,
            }
            Ok(())
        };
        update.await.with_context(|| format!("labelling the {kind} {name}"))
    }
}
