//! Collects the nodes, the quotas and the pods that manifests describe.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::gang::{GroupKind, Membership, Size};
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::workload::template_pointer;
use aliquot_cluster::{pod, quota};
use aliquot_model::Quota;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::fleet::Fleet;
use crate::limits::{MAX_NODES, MAX_PODS};
use crate::node_filters::{PlannedNode, amount};
use crate::standing::Definitions;
use crate::workload::{self, Copies, Template, Workload, namespace_or};
use crate::yaml::{FileError, Flaw, Source, typed};

#[derive(Default)]
pub struct Input {
    dialects: Dialects,
    /// For the objects that name none. Empty is `default`.
    pub namespace: String,
    pub(super) nodes: BTreeMap<String, PlannedNode>,
    pub(super) workloads: Vec<Workload>,
    /// By namespace and name.
    pub(super) quotas: BTreeMap<(String, String), Quota>,
    pub definitions: Definitions,
    pub(super) notes: BTreeSet<String>,
    /// Of a live cluster's quotas. They matter once a pod of that namespace is planned.
    notes_by_namespace: BTreeMap<String, BTreeSet<String>>,
    pod_count: usize,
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

    /// It comes before any file. Of the pods it takes those that have a node, and last `subject`.
    pub fn add_cluster(
        &mut self,
        snapshot: &Snapshot,
        subject: Option<&Pod>,
    ) -> anyhow::Result<()> {
        let unread = |name: String| move |flaw: Flaw| anyhow::anyhow!("{name}: {flaw}");
        for node in &snapshot.nodes {
            let host = PlannedNode::from_node((**node).clone())
                .map(|host| PlannedNode { blocked: snapshot.blocked(node), ..host });
            host.and_then(|host| self.add_host(host)).map_err(unread(node.name_any()))?;
        }
        let is_resident = |it: &&Pod| {
            pod::node_name(it).is_some() && subject.is_none_or(|own| own.uid() != it.uid())
        };
        for pod in snapshot.pods.iter().map(|it| &**it).filter(is_resident).chain(subject) {
            self.take(&json!(pod), None).map_err(unread(pod.name_any()))?;
        }
        self.residents = self.workloads.len();
        self.notes.clear();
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
                if object["apiVersion"] != "aliquot.dev/v1" || kind != "Fleet" {
                    let cause = "write `apiVersion: aliquot.dev/v1` and `kind: Fleet`";
                    return Err(Flaw::new("kind", cause));
                }
                let fleet = typed::<Fleet>(object, &mut BTreeSet::new())?;
                for (path, host) in fleet.nodes(&mut self.card_count)? {
                    self.add_host(host).map_err(|flaw| flaw.inside(&path))?;
                }
            }
            ("", "Node", _) => {
                self.add_host(PlannedNode::from_node(typed(object, &mut BTreeSet::new())?)?)?
            }
            ("", "ResourceQuota", _) => self.add_quota(typed(object, &mut BTreeSet::new())?)?,
            ("scheduling.k8s.io", "PriorityClass", _) => {
                self.definitions.add_class(typed(object, &mut BTreeSet::new())?)
            }
            _ if let Some(kind) = GroupKind::of(group, kind) => {
                let metadata = typed(&object["metadata"], &mut BTreeSet::new())
                    .map_err(|it| it.inside("metadata"))?;
                ["/spec/minMember", "/spec/schedulingPolicy/gang/minCount"]
                    .iter()
                    .try_for_each(|it| workload::count_at(object, it).map(drop))?;
                let namespace = namespace_or(&metadata, &self.namespace);
                self.definitions.add_group(
                    kind,
                    (&namespace, &metadata.name.unwrap_or_default()),
                    &object["spec"],
                );
            }
            ("" | "apps" | "batch", _, Some(pointer)) => {
                let copies = workload::copies(kind, object)?;
                self.add_workload(Template {
                    object,
                    kind,
                    pointer,
                    copies,
                    suffix: String::new(),
                    gang: None,
                })?;
            }
            ("batch.volcano.sh", "Job", _) => self.add_volcano_job(object)?,
            (_, list, _) if list.ends_with("List") && object["items"].is_array() => {
                for (at, item) in object["items"].as_array().into_iter().flatten().enumerate() {
                    self.take(item, list.strip_suffix("List").filter(|kind| !kind.is_empty()))
                        .map_err(|flaw| flaw.inside(&format!("items/{at}")))?;
                }
            }
            _ => {
                _ = self
                    .notes
                    .insert(format!("skipped the kind {kind:?}, which plan does not read"))
            }
        }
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

    fn add_volcano_job(&mut self, object: &Value) -> Result<(), Flaw> {
        let tasks = object["spec"]["tasks"].as_array();
        let tasks =
            tasks.ok_or_else(|| Flaw::new("spec/tasks", "a Volcano Job needs a list of tasks"))?;
        let count = |at| workload::count_at(object, &format!("/spec/tasks/{at}/replicas"));
        let counts = (0..tasks.len()).map(count).collect::<Result<Vec<_>, _>>()?;
        let all = counts.iter().flatten().fold(0, |sum: usize, it| sum.saturating_add(*it));
        let size = Size::Given(workload::count_at(object, "/spec/minAvailable")?.unwrap_or(all));
        let gang = object["metadata"]["name"]
            .as_str()
            .map(|name| Membership { name: name.to_owned(), size });
        for (at, (task, count)) in tasks.iter().zip(counts).enumerate() {
            self.add_workload(Template {
                object,
                kind: "Job",
                gang: gang.clone(),
                pointer: &format!("/spec/tasks/{at}/template"),
                copies: Copies::Numbered(count.unwrap_or(0)),
                suffix: task["name"]
                    .as_str()
                    .map_or(format!("-default{at}"), |it| format!("-{it}")),
            })?;
        }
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
        self.workloads.push(workload);
        Ok(())
    }
}
