//! Collects the nodes, the quotas and the pods that manifests describe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::gang::GroupKind;
use aliquot_cluster::memo::Memo;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::workload::template_pointer;
use aliquot_cluster::{pod, quota};
use aliquot_model::Quota;
use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::claims::Claims;
use crate::fleet::Fleet;
use crate::limits::{MAX_NODES, MAX_PODS};
use crate::node_filters::{PlannedNode, amount};
use crate::operators::{self, Part};
use crate::output::Skipped;
use crate::pod_affinity::Namespaces;
use crate::standing::Definitions;
use crate::workload::{self, Copies, Phase, Template, Workload, count_at, namespace_or};
use crate::yaml::{FileError, Flaw, Source, typed};

/// What a live cluster's objects have been read as, so that the next question need not read them again.
#[derive(Default)]
pub struct Readings {
    nodes: Memo<Node, Result<PlannedNode, Flaw>>,
    pods: Memo<Pod, Result<Arc<Workload>, Flaw>>,
}

impl Readings {
    pub fn forget_the_gone(&mut self) {
        self.nodes.forget_the_gone();
        self.pods.forget_the_gone();
    }
}

#[derive(Clone, Default)]
pub struct Input {
    dialects: Dialects,
    /// For the objects that name none. Empty is `default`.
    pub namespace: String,
    pub(super) nodes: BTreeMap<String, PlannedNode>,
    pub(super) workloads: Vec<Arc<Workload>>,
    pub namespaces: Namespaces,
    pub(super) skipped: Vec<Skipped>,
    /// The nodes that have been taken away.
    pub(super) without: Vec<String>,
    /// Kubeflow's, by name, and the TrainJobs that have come before theirs.
    runtimes: BTreeMap<String, Value>,
    early_jobs: Vec<Value>,
    /// By namespace and name.
    pub(super) quotas: BTreeMap<(String, String), Quota>,
    pub definitions: Definitions,
    pub(super) claims: Claims,
    pub(super) notes: BTreeSet<String>,
    /// Of a live cluster's quotas. They matter once a pod of that namespace is planned.
    notes_by_namespace: BTreeMap<String, BTreeSet<String>>,
    pub(super) pod_count: usize,
    /// Those of the Fleets.
    card_count: usize,
    /// How many of the first workloads are a live cluster's own. They count, and are not reported.
    pub(super) residents: usize,
}

impl Input {
    pub fn new(dialects: Dialects) -> Self {
        Self { dialects, ..Self::default() }
    }

    pub fn read(&mut self, file: &str, bytes: &[u8]) -> Result<(), FileError> {
        Source::new(file, bytes).for_each(|document| self.take(&document, None))
    }

    /// It comes after the last file.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        for job in std::mem::take(&mut self.early_jobs) {
            let named = |flaw| anyhow::anyhow!("the TrainJob {}: {flaw}", job["metadata"]["name"]);
            self.add_other(("trainer.kubeflow.org", "TrainJob"), &job).map_err(named)?;
        }
        Ok(())
    }

    /// Its pods need other nodes, and take the first turns.
    pub fn take_away(&mut self, node: &str) -> anyhow::Result<()> {
        self.nodes.remove(node).with_context(|| format!("the input has no node {node:?}"))?;
        let is_on_it = |it: &Workload| {
            it.node_name.as_deref() == Some(node) && matches!(it.copies, Copies::Itself)
        };
        self.residents -= self.workloads[..self.residents].iter().filter(|it| is_on_it(it)).count();
        let pods = self.workloads.extract_if(.., |it| is_on_it(it)).map(Arc::unwrap_or_clone);
        let pods = pods.filter(|it| !it.is_transient && !matches!(it.phase, Phase::Ended));
        let anew = |it| {
            Arc::new(Workload { node_name: None, has_arrived: false, phase: Phase::New, ..it })
        };
        let displaced: Vec<_> = pods.map(anew).collect();
        self.workloads.splice(self.residents..self.residents, displaced);
        self.without.push(node.to_owned());
        Ok(())
    }

    pub(crate) fn read_pod(&self, pod: &Pod) -> Result<Workload, Flaw> {
        let (object, (suffix, gang)) = (&json!(pod), Default::default());
        let template =
            Template { object, kind: "Pod", pointer: "", copies: Copies::Itself, suffix, gang };
        Workload::read(template, &self.dialects, &self.namespace, &mut BTreeSet::new())
    }

    /// It comes before any file. Of the pods it takes those that have a node, but for `subject`.
    pub fn add_cluster(
        &mut self,
        snapshot: &Snapshot,
        subject: Option<&Pod>,
        readings: &mut Readings,
    ) -> anyhow::Result<()> {
        let unread = |name: String| move |flaw: Flaw| anyhow::anyhow!("{name}: {flaw}");
        for node in &snapshot.nodes {
            let host =
                readings.nodes.get(node, |it| PlannedNode::from_node(&self.dialects, it)).clone();
            let host = host.map(|host| PlannedNode { blocked: snapshot.blocked(node), ..host });
            host.and_then(|host| self.add_host(host)).map_err(unread(node.name_any()))?;
        }
        let is_resident = |it: &&Arc<Pod>| {
            pod::node_name(it).is_some()
                && subject.is_none_or(|own| own.metadata.uid != it.metadata.uid)
        };
        for pod in snapshot.pods.iter().filter(is_resident) {
            let workload = readings.pods.get(pod, |it| self.read_pod(it).map(Arc::new)).clone();
            self.workloads.push(workload.map_err(|flaw| unread(pod.name_any())(flaw))?);
        }
        (self.residents, self.pod_count) = (self.workloads.len(), self.workloads.len());
        self.claims.claims.extend(snapshot.claims().clone());
        for quota in &snapshot.quotas {
            self.add_quota((**quota).clone()).map_err(unread(quota.name_any()))?;
            let remarks = std::mem::take(&mut self.notes);
            self.notes_by_namespace
                .entry(quota.namespace().unwrap_or_default())
                .or_default()
                .extend(remarks);
        }
        Ok(())
    }

    /// The items of a `PodList` and the like state no kind of their own.
    fn take(&mut self, object: &Value, implied_kind: Option<&str>) -> Result<(), Flaw> {
        let kind = object["kind"]
            .as_str()
            .or(implied_kind)
            .ok_or_else(|| Flaw::new("", "this is not a Kubernetes object, as it has no `kind`"))?;
        let group =
            object["apiVersion"].as_str().and_then(|it| it.split_once('/')).map_or("", |it| it.0);
        match (group, kind, template_pointer(kind)) {
            ("aliquot.dev", _, _) | ("", "Fleet", _) => {
                for (path, host) in Fleet::read(object)?.nodes(&mut self.card_count)? {
                    self.add_host(host).map_err(|flaw| flaw.inside(&path))?;
                }
            }
            ("", "Node", _) => {
                let node = typed(object, &mut BTreeSet::new())?;
                self.add_host(PlannedNode::from_node(&self.dialects, &node)?)?
            }
            ("", "Namespace", _) => {
                let ObjectMeta { name, labels, .. } = metadata(object)?;
                self.namespaces.insert(name.unwrap_or_default(), labels.unwrap_or_default());
            }
            ("trainer.kubeflow.org", "TrainingRuntime" | "ClusterTrainingRuntime", _) => {
                self.runtimes.insert(metadata(object)?.name.unwrap_or_default(), object.clone());
            }
            ("trainer.kubeflow.org", "TrainJob", _) if self.runtime_of(object).is_none() => {
                self.early_jobs.push(object.clone())
            }
            ("", "ResourceQuota", _) => self.add_quota(typed(object, &mut BTreeSet::new())?)?,
            ("resource.k8s.io", "ResourceClaim", _) => {
                let claim: ResourceClaim = self.typed_claim(object)?;
                self.claims.claims.insert(self.key(object)?, Arc::new(claim));
            }
            ("resource.k8s.io", "ResourceClaimTemplate", _) => {
                let template: ResourceClaimTemplate = self.typed_claim(object)?;
                self.claims.templates.insert(self.key(object)?, template.spec.spec);
            }
            ("scheduling.k8s.io", "PriorityClass", _) => {
                self.definitions.add_class(typed(object, &mut BTreeSet::new())?)
            }
            _ if let Some(kind) = GroupKind::of(group, kind) => {
                let metadata = metadata(object)?;
                ["/spec/minMember", "/spec/schedulingPolicy/gang/minCount"]
                    .iter()
                    .try_for_each(|it| count_at(object, it).map(drop))?;
                let namespace = namespace_or(&metadata, &self.namespace);
                self.definitions.add_group(
                    kind,
                    (&namespace, &metadata.name.unwrap_or_default()),
                    &object["spec"],
                );
            }
            ("" | "apps" | "batch", _, Some(pointer)) => {
                let copies = match kind {
                    "Pod" => Copies::Itself,
                    _ if self.is_dormant(kind, object)? => return Ok(()),
                    "DaemonSet" => Copies::OnEachNode,
                    "Job" => Copies::Numbered(operators::job_size(object, "/spec")?),
                    "CronJob" => {
                        Copies::Numbered(operators::job_size(object, "/spec/jobTemplate/spec")?)
                    }
                    _ => Copies::Numbered(count_at(object, "/spec/replicas")?.unwrap_or(1)),
                };
                self.add_workload(Template {
                    object,
                    kind,
                    pointer,
                    copies,
                    suffix: String::new(),
                    gang: None,
                })?;
            }
            (_, list, _) if list.ends_with("List") && object["items"].is_array() => {
                for (at, item) in object["items"].as_array().into_iter().flatten().enumerate() {
                    self.take(item, list.strip_suffix("List").filter(|kind| !kind.is_empty()))
                        .map_err(|flaw| flaw.inside(&format!("items/{at}")))?;
                }
            }
            _ => self.add_other((group, kind), object)?,
        }
        Ok(())
    }

    /// A misspelt amount would make a claim one for a whole card.
    fn typed_claim<T: DeserializeOwned>(&mut self, object: &Value) -> Result<T, Flaw> {
        let mut unknown = BTreeSet::new();
        let read = typed(object, &mut unknown)?;
        self.notes.extend(
            unknown.iter().map(|it| format!("ignored the unknown field {it:?} in a claim")),
        );
        Ok(read)
    }

    fn key(&self, object: &Value) -> Result<(String, String), Flaw> {
        let own = metadata(object)?;
        Ok((namespace_or(&own, &self.namespace), own.name.unwrap_or_default()))
    }

    fn runtime_of(&self, job: &Value) -> Option<&Value> {
        self.runtimes.get(job["spec"]["runtimeRef"]["name"].as_str()?)
    }

    fn add_other(&mut self, (group, kind): (&str, &str), object: &Value) -> Result<(), Flaw> {
        let Some(parts) = operators::parts((group, kind), object, self.runtime_of(object))? else {
            if kind == "TrainJob" {
                return self.skip(kind, object, "its runtime is not in the input");
            }
            if self.asks_for_gpus(object) {
                return self.skip(kind, object, "plan does not read that kind");
            }
            self.notes.insert(format!("skipped the kind {kind:?}, which plan does not read"));
            return Ok(());
        };
        if self.is_dormant(kind, object)? {
            return Ok(());
        }
        for Part { suffix, count, template, gang } in parts {
            let made;
            let (object, pointer) = match &template {
                operators::Source::At(pointer) => (object, pointer.as_str()),
                operators::Source::Made(template) => {
                    made = json!({"metadata": object["metadata"], "spec": template});
                    (&made, "/spec")
                }
            };
            self.add_workload(Template {
                object,
                kind,
                pointer,
                copies: Copies::Numbered(count),
                suffix,
                gang,
            })?;
        }
        Ok(())
    }

    /// Whether a workload has no pods for now.
    fn is_dormant(&mut self, kind: &str, object: &Value) -> Result<bool, Flaw> {
        let is_suspended = operators::is_suspended(object);
        if is_suspended && self.asks_for_gpus(object) {
            self.skip(kind, object, "it is suspended")?;
        } else if is_suspended {
            let name = metadata(object)?.name.unwrap_or_default();
            self.notes.insert(format!("skipped the {kind} {name}, as it is suspended"));
        }
        Ok(is_suspended || workload::has_finished(object))
    }

    fn asks_for_gpus(&self, value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(|it| self.asks_for_gpus(it)),
            Value::Object(fields) => fields.iter().any(|(key, it)| {
                self.dialects.covers(key) && !it.is_object() && *it != 0 && *it != "0"
                    || self.asks_for_gpus(it)
            }),
            _ => false,
        }
    }

    fn skip(&mut self, kind: &str, object: &Value, reason: &str) -> Result<(), Flaw> {
        let own = metadata(object)?;
        let (namespace, name) = (namespace_or(&own, &self.namespace), own.name.unwrap_or_default());
        let asks = if self.asks_for_gpus(object) { "asks" } else { "may ask" };
        self.notes.insert(format!(
            "the {kind} {namespace}/{name} {asks} for GPUs, and is NOT counted, as {reason}"
        ));
        self.skipped.push(Skipped {
            kind: kind.to_owned(),
            namespace,
            name,
            reason: reason.to_owned(),
        });
        Ok(())
    }

    fn add_host(&mut self, host: PlannedNode) -> Result<(), Flaw> {
        if self.nodes.len() == MAX_NODES {
            return Err(crate::limits::too_many_nodes());
        }
        match self.nodes.insert(host.name.clone(), host) {
            Some(twin) => {
                Err(Flaw::new("", format!("two nodes are named {:?}; rename one", twin.name)))
            }
            None => Ok(()),
        }
    }

    fn add_quota(
        &mut self,
        ResourceQuota { metadata, spec, .. }: ResourceQuota,
    ) -> Result<(), Flaw> {
        let name = metadata
            .name
            .clone()
            .ok_or_else(|| Flaw::new("metadata", "a ResourceQuota needs a name"))?;
        let (spec, mut remarks) = (spec.unwrap_or_default(), Vec::new());
        let quota = quota::read(&self.dialects, &spec, &mut remarks);
        for (key, written) in spec.hard.iter().flatten() {
            amount(key, written).map_err(|flaw| flaw.inside("spec/hard"))?;
            let is_misspelt = quota::meant_key(&self.dialects, key).is_some();
            if !is_misspelt && quota.caps.iter().chain(&quota.guarantees).all(|cap| cap.key != *key)
            {
                remarks.push(format!("{key} is left to Kubernetes, and is not applied here"));
            }
        }
        self.notes.extend(remarks.iter().map(|remark| format!("{name}: {remark}")));
        self.quotas.insert((namespace_or(&metadata, &self.namespace), name), quota);
        Ok(())
    }

    fn add_workload(&mut self, template: Template) -> Result<(), Flaw> {
        self.pod_count = self.pod_count.saturating_add(match template.copies {
            Copies::Itself => 1,
            Copies::Numbered(count) => count,
            Copies::OnEachNode => self.nodes.len(),
        });
        if self.pod_count > MAX_PODS {
            return Err(Flaw::new(
                "",
                format!("plan takes at most {MAX_PODS} pods; split the input"),
            ));
        }
        let workload = Workload::read(template, &self.dialects, &self.namespace, &mut self.notes)?;
        self.notes.extend(self.notes_by_namespace.remove(&workload.namespace).unwrap_or_default());
        self.workloads.push(workload.into());
        Ok(())
    }
}

fn metadata(object: &Value) -> Result<ObjectMeta, Flaw> {
    let own: Option<_> =
        typed(&object["metadata"], &mut BTreeSet::new()).map_err(|it| it.inside("metadata"))?;
    Ok(own.unwrap_or_default())
}
