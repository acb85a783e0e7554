//! Collects the nodes and the pods that manifests describe.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use aliquot_cluster::spec::Refused;
use aliquot_cluster::{pod, spec, workload};
use aliquot_core::assignment::Assignment;
use aliquot_core::books::Holding;
use aliquot_core::ledger::PodState;
use aliquot_core::request::Request;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::fleet::Fleet;
use super::host::{Host, Needs};
use super::yaml::{FileError, Flaw, Source, typed};
use super::{MAX_NODES, MAX_PODS};

pub enum Copies {
    /// A Pod, under its own name.
    Itself,
    Numbered(usize),
    OnEachNode,
}

/// Where a Pod from a live cluster stands.
pub enum Standing {
    New,
    Ended,
    Running { holding: Option<Holding>, assignment: Assignment },
}

pub struct Workload {
    pub namespace: String,
    pub name: String,
    /// The names by which its own pods can refer to it, if it is from a live cluster.
    pub aliases: Vec<String>,
    pub copies: Copies,
    pub request: Result<Request, Refused>,
    pub needs: Needs,
    pub node_name: Option<String>,
    pub standing: Standing,
}

#[derive(Default)]
pub struct Input {
    pub(super) hosts: BTreeMap<String, Host>,
    pub(super) workloads: Vec<Workload>,
    /// The controllers whose pods are in the input, and must not be counted again.
    pub(super) owners: HashSet<String>,
    pub(super) notes: BTreeSet<String>,
    pod_count: usize,
}

impl Input {
    pub fn read(&mut self, file: &str, bytes: &[u8]) -> Result<(), FileError> {
        Source::new(file, bytes).for_each(|document| self.take(&document, None))
    }

    /// The items of a `PodList` and the like state no kind of their own.
    fn take(&mut self, object: &Value, implied_kind: Option<&str>) -> Result<(), Flaw> {
        let kind = object["kind"]
            .as_str()
            .or(implied_kind)
            .ok_or_else(|| Flaw::new("", "this is not a Kubernetes object, as it has no `kind`"))?;
        let group =
            object["apiVersion"].as_str().and_then(|it| it.split_once('/')).map_or("", |it| it.0);
        let mut unknown = BTreeSet::new();
        match (group, kind, workload::pod_spec_pointer(kind)) {
            ("aliquot.dev", _, _) | ("", "Fleet", _) => {
                if object["apiVersion"] != "aliquot.dev/v1" || kind != "Fleet" {
                    let cause = "write `apiVersion: aliquot.dev/v1` and `kind: Fleet`";
                    return Err(Flaw::new("kind", cause));
                }
                for (path, host) in typed::<Fleet>(object, &mut BTreeSet::new())?.hosts()? {
                    self.add_host(host).map_err(|flaw| flaw.inside(&path))?;
                }
            }
            ("", "Node", _) => {
                self.add_host(Host::from_node(typed(object, &mut BTreeSet::new())?)?)?
            }
            ("" | "apps" | "batch", _, Some(pointer)) => {
                self.add_workload(kind, object, pointer, &mut unknown)?
            }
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
        let notes = unknown
            .iter()
            .map(|field| format!("ignored the unknown field {field:?} in a pod's spec"));
        self.notes.extend(notes);
        Ok(())
    }

    fn add_host(&mut self, host: Host) -> Result<(), Flaw> {
        if self.hosts.len() == MAX_NODES {
            return Err(super::too_many_nodes());
        }
        match self.hosts.insert(host.name.clone(), host) {
            Some(twin) => {
                Err(Flaw::new("", format!("two nodes are named {:?}; rename one", twin.name)))
            }
            None => Ok(()),
        }
    }

    fn add_workload(
        &mut self,
        kind: &str,
        object: &Value,
        pointer: &str,
        unknown: &mut BTreeSet<String>,
    ) -> Result<(), Flaw> {
        let part = |pointer: &str| {
            let found = object.pointer(pointer).filter(|part| !part.is_null());
            found.ok_or_else(|| Flaw::new(pointer, format!("a {kind} needs this field")))
        };
        let metadata: ObjectMeta =
            typed(part("/metadata")?, &mut BTreeSet::new()).map_err(|it| it.inside("metadata"))?;
        let name = metadata.name.clone().or(metadata.generate_name.clone());
        let name = name.ok_or_else(|| Flaw::new("metadata", format!("a {kind} needs a name")))?;
        let spec: PodSpec = typed(part(pointer)?, unknown).map_err(|flaw| flaw.inside(pointer))?;
        check_containers(&spec).map_err(|flaw| flaw.inside(pointer))?;
        let needs = Needs::of(&spec).map_err(|flaw| flaw.inside(pointer))?;

        let copies = copies(kind, object)?;
        self.pod_count = self.pod_count.saturating_add(match copies {
            Copies::Itself => 1,
            Copies::Numbered(count) => count,
            Copies::OnEachNode => self.hosts.len(),
        });
        if self.pod_count > MAX_PODS {
            return Err(Flaw::new(
                "",
                format!("plan takes at most {MAX_PODS} pods; split the input"),
            ));
        }

        let affinity = spec.affinity.as_ref();
        if affinity.is_some_and(|it| it.pod_affinity.is_some() || it.pod_anti_affinity.is_some())
            || spec.topology_spread_constraints.is_some()
        {
            self.notes.insert(
                "pod affinity and topology spread are left to kube-scheduler, and not applied here"
                    .into(),
            );
        }
        let request = spec::read(&spec).map(|reading| {
            self.notes.extend(reading.warnings.iter().map(|warning| format!("{name}: {warning}")));
            reading.request
        });
        self.owners
            .extend(metadata.owner_references.iter().flatten().map(|owner| owner.uid.clone()));
        let (uid, node_name) =
            (metadata.uid.clone(), spec.node_name.clone().filter(|it| !it.is_empty()));
        let status =
            object.get("status").filter(|status| kind == "Pod" && status["phase"].is_string());
        let status = status.map_or(Ok(None), |it| typed(it, &mut BTreeSet::new()));
        let pod = Pod {
            metadata,
            spec: Some(spec),
            status: status.map_err(|flaw| flaw.inside("status"))?,
        };
        let standing = match pod::state(&pod) {
            _ if pod::has_ended(&pod) => Standing::Ended,
            state
                if node_name.is_some() && pod.status.is_some()
                    || matches!(state, PodState::Bound { .. }) && kind == "Pod" =>
            {
                Standing::Running {
                    holding: if let PodState::Bound { holding, .. } = state {
                        Some(holding)
                    } else {
                        None
                    },
                    assignment: pod::assignment(&pod).and_then(Result::ok).unwrap_or_default(),
                }
            }
            _ => Standing::New,
        };
        let namespace = pod::reference(&pod).namespace;
        self.owners.extend(deployment_of(&pod.metadata).map(|name| format!("{namespace}/{name}")));
        let by_name =
            uid.as_ref().filter(|_| kind == "Deployment").map(|_| format!("{namespace}/{name}"));
        let aliases = uid.into_iter().chain(by_name).collect();
        self.workloads.push(Workload {
            namespace,
            name,
            aliases,
            copies,
            request,
            needs,
            node_name,
            standing,
        });
        Ok(())
    }
}

fn check_containers(spec: &PodSpec) -> Result<(), Flaw> {
    if spec.containers.is_empty() {
        return Err(Flaw::new("containers", "a pod needs at least one container"));
    }
    let mut names = HashSet::from([""]);
    match spec::members(spec).find(|member| !names.insert(&member.container.name)) {
        Some(member) => {
            let path = member.pointer();
            Err(Flaw::new(
                path.trim_start_matches("/spec"),
                "each container needs a name of its own",
            ))
        }
        None => Ok(()),
    }
}

fn has_finished(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .any(|it| (it["type"] == "Complete" || it["type"] == "Failed") && it["status"] == "True")
}

/// A Deployment's pods name only their ReplicaSet, whose name is the Deployment's and a hash.
fn deployment_of(pod: &ObjectMeta) -> Option<&str> {
    let owner = pod.owner_references.as_ref()?.iter().find(|owner| owner.kind == "ReplicaSet")?;
    owner.name.strip_suffix(pod.labels.as_ref()?.get("pod-template-hash")?)?.strip_suffix('-')
}

/// How many pods an object has at once.
fn copies(kind: &str, object: &Value) -> Result<Copies, Flaw> {
    let number = |pointer: &str| {
        let value = object.pointer(pointer).unwrap_or(&Value::Null);
        typed::<Option<usize>>(value, &mut BTreeSet::new()).map_err(|_| {
            Flaw::new(
                pointer,
                format!("{value} is not a count; write a whole number, with no quotes"),
            )
        })
    };
    let job = |spec: &str| {
        let most = number(&format!("{spec}/completions"))?.unwrap_or(usize::MAX);
        Ok(number(&format!("{spec}/parallelism"))?.unwrap_or(1).min(most))
    };
    Ok(Copies::Numbered(match kind {
        "Pod" => return Ok(Copies::Itself),
        "DaemonSet" => return Ok(Copies::OnEachNode),
        "Job" | "CronJob" if object["spec"]["suspend"] == true => 0,
        "Job" if has_finished(object) => 0,
        "Job" => job("/spec")?,
        "CronJob" => job("/spec/jobTemplate/spec")?,
        _ => number("/spec/replicas")?.unwrap_or(1),
    }))
}
