//! Reads an object that is a Pod, or makes some.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use aliquot_cluster::claim::Claimant;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::gang::{self, Membership, Size};
use aliquot_cluster::object::namespace;
use aliquot_cluster::pod_spec::{self, GROUP_NAME};
use aliquot_cluster::pod_state::{PodState, UnassignedPod};
use aliquot_cluster::workload::deployment_of;
use aliquot_cluster::{mistakes, mobility, pod};
use aliquot_model::{Assignment, Holder, Request};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use crate::node_filters::Needs;
use crate::pod_affinity::PodAffinity;
use crate::standing::{Claimed, Definitions, Standing};
use crate::yaml::{Flaw, typed};

#[derive(Clone)]
pub enum Copies {
    /// A Pod, under its own name.
    Itself,
    Numbered(usize),
    OnEachNode,
}

/// Where a Pod from a live cluster stands.
#[derive(Clone)]
pub enum Phase {
    New,
    Ended,
    Running {
        holder: Option<Holder>,
        assignment: Assignment,
    },
    /// It has no assignment. What it holds depends on its node's cards and report.
    Unassigned(Box<UnassignedPod>),
}

#[derive(Clone)]
pub struct Workload {
    pub namespace: String,
    pub name: String,
    /// The names by which its own pods can refer to it, if it is from a live cluster.
    pub aliases: Vec<String>,
    /// The names by which it refers to its controllers.
    pub owners: Vec<String>,
    pub copies: Copies,
    /// The error says why it is refused.
    pub request: Result<Request, String>,
    /// Whether it goes with its node, or is going anyway, and so needs no other.
    pub is_transient: bool,
    /// For a pod that may be moved, whether only its own node is known to suit it.
    pub is_tied: Option<bool>,
    /// The name of a pod's Deployment, and the hash of its template.
    pub deployment: Option<(String, String)>,
    pub claimant: Option<Arc<Claimant>>,
    pub needs: Needs,
    /// The extended resources that its limits name.
    pub resources: Vec<String>,
    pub affinity_terms: PodAffinity,
    pub has_preferences: bool,
    /// Whether a node can have only one of its pods.
    pub is_solitary: bool,
    pub claimed: Claimed,
    /// It is known once all the input has been read.
    pub standing: Standing,
    pub node_name: Option<String>,
    /// Whether a kubelet has it already, so that only its cards are left to find.
    pub has_arrived: bool,
    pub phase: Phase,
}

/// One pod template of an object.
pub struct Template<'a> {
    pub object: &'a Value,
    pub kind: &'a str,
    /// The JSON pointer to what has the pods' `metadata` and `spec`.
    pub pointer: &'a str,
    pub copies: Copies,
    /// What follows the object's name in its pods' names.
    pub suffix: String,
    /// That which the object's controller makes of its pods.
    pub gang: Option<Membership>,
}

impl Workload {
    /// The namespace and the name of its gang.
    pub fn gang(&self) -> Option<(&str, &str)> {
        Some((&self.namespace, &self.standing.gang.as_ref()?.0))
    }
    pub fn read(
        template: Template,
        dialects: &Dialects,
        usual_namespace: &str,
        notes: &mut BTreeSet<String>,
    ) -> Result<Self, Flaw> {
        let Template { object, kind, pointer, copies, suffix, gang } = template;
        let part = |pointer: &str| {
            let found = object.pointer(pointer).filter(|part| !part.is_null());
            found.ok_or_else(|| Flaw::new(pointer, format!("a {kind} needs this field")))
        };
        let metadata_at = |pointer: &str| {
            typed::<ObjectMeta>(part(pointer)?, &mut BTreeSet::new())
                .map_err(|it| it.inside(pointer))
        };
        let own = metadata_at("/metadata")?;
        let name = own.name.clone().or(own.generate_name.clone());
        let name = name.ok_or_else(|| Flaw::new("metadata", format!("a {kind} needs a name")))?;
        let namespace = namespace_or(&own, usual_namespace);

        let (at_metadata, at_spec) = (format!("{pointer}/metadata"), format!("{pointer}/spec"));
        let mut metadata = if part(&at_metadata).is_ok() {
            metadata_at(&at_metadata)?
        } else {
            ObjectMeta::default()
        };
        metadata.namespace = Some(namespace.clone());
        let native = gang::native(part(&at_spec)?).map(|it| (gang::NATIVE.to_owned(), it));
        native
            .into_iter()
            .for_each(|(key, it)| _ = metadata.annotations.get_or_insert_default().insert(key, it));
        let gang = gang.or(gang::read(&metadata).ok().flatten());
        if kind != "Pod" {
            let annotations = metadata.annotations.get_or_insert_default();
            annotations.entry(GROUP_NAME.to_owned()).or_insert_with(|| name.clone());
        }
        let (mut unknown, inside) = (BTreeSet::new(), |flaw: Flaw| flaw.inside(&at_spec));
        let spec: PodSpec = typed(part(&at_spec)?, &mut unknown).map_err(inside)?;
        unknown.retain(|it| !["schedulingGroup", "workloadRef"].contains(&it.as_str()));
        // A size alone makes a gang of one controller's pods.
        let gang = gang.or(gang::read(&metadata)
            .ok()
            .flatten()
            .filter(|it| matches!(it.size, Size::Given(_))));
        let (claimed, is_solitary) =
            (Claimed::new(&spec, gang), pod_spec::is_solitary(&metadata, &spec));
        notes.extend(
            unknown.iter().map(|it| format!("ignored the unknown field {it:?} in a pod's spec")),
        );
        notes.extend(crate::unmodelled::notes(&spec));
        check_containers(&spec).map_err(inside)?;
        let needs = Needs::of(dialects, &spec).map_err(inside)?;
        let affinity_terms = PodAffinity::of(&metadata, &spec).map_err(inside)?;
        let misplaced = mistakes::of_workload(dialects, kind, object);
        notes.extend(misplaced.iter().map(|warning| format!("{name}: {warning}")));
        let request = mistakes::review(dialects, &metadata, &spec).map(|reading| {
            notes.extend(reading.warnings.iter().map(|warning| format!("{name}: {warning}")));
            reading.request
        });
        let request = request.map_err(|refused| refused.to_string());
        let owner = aliquot_cluster::object::controller(&own).map_or(kind, |it| &it.kind);
        let is_transient =
            ["DaemonSet", "Node"].contains(&owner) || own.deletion_timestamp.is_some();
        let is_tied = mobility::read(dialects, &metadata, &spec).map(|it| it.is_tied);
        let standing = Definitions::default().resolve(&namespace, &claimed, &mut BTreeSet::new());

        let node_name = spec.node_name.clone().filter(|it| !it.is_empty());
        let resources = pod_spec::members(&spec)
            .flat_map(pod_spec::Member::extended_resources)
            .map(String::from)
            .collect();
        let has_preferences = pod_spec::has_preferences(&spec);
        let status = object.get("status").filter(|it| kind == "Pod" && it["phase"].is_string());
        let status = status.map_or(Ok(None), |it| typed(it, &mut BTreeSet::new()));
        let status = status.map_err(|flaw| flaw.inside("status"))?;
        let pod = Pod { metadata, spec: Some(spec), status };
        let phase =
            if kind == "Pod" { phase(dialects, &pod, node_name.is_some()) } else { Phase::New };
        let by_name = |name: &str| format!("{namespace}/{name}");
        let as_deployment =
            own.uid.as_ref().filter(|_| kind == "Deployment").map(|_| by_name(&name));
        let aliases = own.uid.iter().cloned().chain(as_deployment).collect();
        let owners = own.owner_references.iter().flatten().map(|owner| owner.uid.clone());
        let owners = owners.chain(deployment_of(&own).map(|(name, _)| by_name(name))).collect();
        let name = name + &suffix;
        Ok(Self {
            namespace,
            name,
            aliases,
            owners,
            copies,
            request,
            claimant: Claimant::read(dialects, &pod).map(Arc::new),
            needs,
            resources,
            affinity_terms,
            has_preferences,
            is_solitary,
            claimed,
            standing,
            is_transient,
            is_tied,
            deployment: deployment_of(&own).map(|(name, hash)| (name.to_owned(), hash.to_owned())),
            has_arrived: kind == "Pod" && node_name.is_some() && own.uid.is_some(),
            node_name,
            phase,
        })
    }
}

pub fn namespace_or(metadata: &ObjectMeta, usual: &str) -> String {
    let own = metadata.namespace.clone().filter(|it| !it.is_empty());
    namespace(&ObjectMeta { namespace: own.or(Some(usual.to_owned())), ..ObjectMeta::default() })
}

fn phase(dialects: &Dialects, pod: &Pod, has_node: bool) -> Phase {
    let holder = match pod::state(dialects, pod) {
        _ if pod::has_ended(pod) => return Phase::Ended,
        PodState::Assigned { holder, .. } => Some(holder),
        PodState::Unassigned(unassigned) => return Phase::Unassigned(unassigned),
        _ if has_node && pod.status.is_some() => None,
        _ => return Phase::New,
    };
    Phase::Running {
        holder,
        assignment: pod::assignment(pod).and_then(Result::ok).unwrap_or_default(),
    }
}

fn check_containers(spec: &PodSpec) -> Result<(), Flaw> {
    if spec.containers.is_empty() {
        return Err(Flaw::new("containers", "a pod needs at least one container"));
    }
    let mut names = HashSet::from([""]);
    match pod_spec::members(spec).find(|member| !names.insert(&member.container.name)) {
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

pub fn has_finished(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    let ends = ["Complete", "Completed", "Succeeded", "Failed"];
    conditions.any(|it| ends.iter().any(|end| it["type"] == *end) && it["status"] == "True")
}

pub fn count_at(object: &Value, pointer: &str) -> Result<Option<usize>, Flaw> {
    let value = object.pointer(pointer).unwrap_or(&Value::Null);
    typed(value, &mut BTreeSet::new()).map_err(|_| {
        Flaw::new(pointer, format!("{value} is not a count; write a whole number, with no quotes"))
    })
}
