//! Reads what a pass decides by: the watches' copies, the kubelet's checkpoint, and our own files.

use std::sync::Arc;

use aliquot_cluster::names::SETTINGS_KEY;
use aliquot_model::{Problem, Settings};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod};
use kube::ResourceExt;
use kube::runtime::reflector::Store;

use crate::container::files::Files;
use crate::container::{claim_records, running, usage};
use crate::context::Options;
use crate::kubelet::checkpoint;
use crate::kubelet::device_plugin::shared::is_registered;
use crate::node_pods::{NodePods, live};
use crate::reconcile::state::{Observed, State};

pub struct Stores {
    pub node: Store<Node>,
    pub pods: Store<Pod>,
    pub settings: Store<ConfigMap>,
    pub namespaces: Store<Namespace>,
}

impl Stores {
    pub async fn observe(&self, options: &Options, state: &mut State) {
        // First, so that nothing else on this thread runs between the rest and the pass.
        let (host, is_plugin_registered) = (&options.host, is_registered(&options.host).await);
        let (node, checkpoint) =
            (self.node.state().pop().unwrap_or_default(), checkpoint::read(host));
        let checkpoint_error = checkpoint.as_ref().err().map(|error| format!("{error:#}"));
        let ((claims, damaged_claims), checkpoint) =
            (claim_records::prepared(host), checkpoint.unwrap_or_default());
        let (dialects, pods) = (options.rules.dialects.clone(), live(self.pods.state()));
        let files = state.hardware.runtime.as_ref().map(|runtime| Files::new(host, runtime));
        let tokens = files.as_ref().map(Files::tokens).unwrap_or_default();
        state.observed = Observed {
            settings: Some(self.settings(options, &node)),
            node,
            node_pods: Arc::new(NodePods { dialects, pods, checkpoint, claims, damaged_claims }),
            checkpoint_error,
            specs: tokens
                .iter()
                .filter(|it| files.iter().any(|files| files.has(it)))
                .cloned()
                .collect(),
            limits: tokens
                .iter()
                .filter_map(|it| Some((it.clone(), files.as_ref()?.limits(it)?)))
                .collect(),
            tokens,
            running: Vec::new(),
            held: Default::default(),
            is_plugin_registered,
            is_hardware_stale: !state.calls.is_empty() && !state.hardware.is_current(host),
        };
        if let Some(files) = files.filter(|_| state.is_elastic()) {
            let locks = std::fs::read_to_string(host.locate("/proc/locks")).ok();
            let Observed { limits, held, .. } = &mut state.observed;
            for (token, limit) in
                limits.iter().flat_map(|(token, it)| it.cards.iter().map(move |it| (token, it)))
            {
                let found = locks
                    .as_ref()
                    .and_then(|locks| usage::held(&files.directory(token), limit, locks));
                held.extend(found.map(|it| ((token.clone(), limit.id.clone()), it)));
            }
        }
        if state.has_departures() {
            state.observed.running = running::running(host)
                .into_iter()
                .map(|it| (it.mounts.token, it.cgroups))
                .collect();
        }
    }

    fn settings(
        &self,
        Options { settings_name: name, node_name, .. }: &Options,
        node: &Node,
    ) -> Result<Settings, Problem> {
        let map = self.settings.state().pop();
        let text = map.as_ref().and_then(|map| map.data.as_ref()?.get(SETTINGS_KEY));
        let text = text.ok_or_else(|| {
            Problem::new(
                format!("the ConfigMap {name} has no {SETTINGS_KEY}"),
                "install the chart again",
            )
        })?;
        let settings: Settings = serde_saphyr::from_str(text).map_err(|error| {
            let cause = error.without_snippet();
            Problem::without_remedy(format!(
                "{SETTINGS_KEY} in the ConfigMap {name} is not applied: {cause}"
            ))
        })?;
        Ok(settings.for_node(node_name, node.labels()))
    }
}
