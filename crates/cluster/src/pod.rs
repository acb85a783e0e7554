//! What a Pod holds, or asks for.

use aliquot_model::{Assignment, Constraints, Holder, HolderKind, RecordError, Request, Role, Uid};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodSpec};

use crate::adoption::peers::GpuContainer;
use crate::adoption::{Adoption, Annotations};
use crate::dialect::set::Dialects;
use crate::elastic::Resize;
use crate::labels::Labels;
use crate::node_selection::NodeSelection;
use crate::pod_state::{Nomination, PendingPod, PodMeta, PodRef, PodState, UnassignedPod};
use crate::{gang, mobility, pod_spec, request};

/// A field selector. A pod that ends leaves it, which a watch shows as a deletion.
pub const NOT_ENDED: &str = "status.phase!=Succeeded,status.phase!=Failed";

pub fn uid(pod: &Pod) -> Uid {
    Uid(pod.metadata.uid.as_deref().unwrap_or_default().into())
}

pub fn reference(pod: &Pod) -> PodRef {
    PodRef {
        uid: uid(pod),
        namespace: crate::object::namespace(&pod.metadata),
        name: pod.metadata.name.clone().unwrap_or_default(),
    }
}

pub fn assignment(pod: &Pod) -> Option<Result<Assignment, RecordError>> {
    crate::object::record(&pod.metadata)
}

/// The kubelet reports these phases only once every container has stopped. A pod that is being
/// deleted has not ended: it uses its cards for as long as its grace period lasts.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), Some("Succeeded" | "Failed"))
}

pub fn is_pending(pod: &Pod) -> bool {
    phase(pod) == Some("Pending")
}

/// Whether the kubelet failed it for want of a device plugin, and its controller has no more use
/// for it. These controllers make another pod, and leave the failed one for ever.
pub fn is_discarded(pod: &Pod) -> bool {
    let reason = pod.status.as_ref().and_then(|it| it.reason.as_deref());
    let controller = crate::object::controller(&pod.metadata);
    phase(pod) == Some("Failed")
        && reason == Some("UnexpectedAdmissionError")
        && assignment(pod).is_some()
        && pod.metadata.deletion_timestamp.is_none()
        && controller.is_some_and(|it| ["ReplicaSet", "ReplicationController"].contains(&&*it.kind))
}

/// The UID by which the kubelet knows the static pod that this one mirrors.
pub fn mirrored(pod: &Pod) -> Option<&str> {
    Some(pod.metadata.annotations.as_ref()?.get("kubernetes.io/config.mirror")?)
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

/// Those of its init containers, and then of the others.
pub fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists =
        pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    lists.flatten().flatten()
}

/// Whether any container whose name `has_gpus` accepts has ever run.
pub fn has_used_gpus(pod: &Pod, has_gpus: impl Fn(&str) -> bool) -> bool {
    let has_run = |it: &ContainerStatus| {
        let state = it.state.as_ref();
        it.restart_count > 0
            || it.last_state.as_ref().is_some_and(|last| last.terminated.is_some())
            || state.is_some_and(|state| state.running.is_some() || state.terminated.is_some())
    };
    statuses(pod).any(|it| has_run(it) && has_gpus(&it.name))
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == kind)
}

pub fn is_unschedulable(pod: &Pod) -> bool {
    condition(pod, "PodScheduled").and_then(|it| it.reason.as_deref()) == Some("Unschedulable")
}

pub fn nomination(pod: &Pod) -> Nomination {
    let field = pod.status.as_ref().and_then(|status| status.nominated_node_name.clone());
    Nomination {
        field: field.filter(|node| !node.is_empty()),
        condition: condition(pod, Nomination::CONDITION).and_then(|it| it.message.clone()),
    }
}

pub fn meta(pod: &Pod) -> PodMeta {
    let restarts = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
    let mut owners = pod.metadata.owner_references.iter().flatten();
    PodMeta {
        pod: reference(pod),
        priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
        created: pod.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
        started: condition(pod, "PodScheduled")
            .filter(|it| it.status == "True")
            .and_then(|it| Some(it.last_transition_time.as_ref()?.0.as_second())),
        labels: Labels::of(pod.metadata.labels.as_ref()),
        is_leaving: pod.metadata.deletion_timestamp.is_some(),
        is_daemon: owners.any(|it| it.kind == "DaemonSet"),
        ends: matches!(restarts, Some("Never" | "OnFailure")),
        controller: crate::object::controller(&pod.metadata).map(|it| Uid(it.uid.as_str().into())),
        gang: gang::read(&pod.metadata).ok().flatten().map(Box::new),
        resize: None,
    }
}

/// Those that its limits ask more than 0 of. A device plugin may serve any of them.
pub fn extended_resources(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.spec.iter().flat_map(pod_spec::members).flat_map(pod_spec::Member::extended_resources)
}

/// It is taken for a pod of our own scheduler's.
pub fn pending(pod: &Pod, request: Request) -> PendingPod {
    let policy = pod.spec.as_ref().and_then(|spec| spec.preemption_policy.as_deref());
    // kube-scheduler says so in no other way.
    let lacks_volume =
        last_refusal(pod).is_some_and(|it| it.to_lowercase().contains("persistentvolumeclaim"));
    PendingPod {
        meta: meta(pod),
        request,
        resources: extended_resources(pod).map(String::from).collect(),
        is_foreign: false,
        parked: is_unschedulable(pod),
        has_preferences: pod.spec.as_ref().is_some_and(pod_spec::has_preferences),
        may_preempt: policy != Some("Never"),
        nomination: nomination(pod),
        selection: pod
            .spec
            .as_ref()
            .filter(|_| !lacks_volume)
            .map(|it| NodeSelection::of(it).into()),
        tied_to: None,
        is_gated: pod.spec.iter().flat_map(|it| &it.scheduling_gates).any(|it| !it.is_empty()),
        is_solitary: pod.spec.as_ref().is_some_and(|it| pod_spec::is_solitary(&pod.metadata, it)),
        depends_on_neighbours: pod.spec.as_ref().is_some_and(pod_spec::depends_on_neighbours),
        waited: Default::default(),
        version: pod.metadata.resource_version.clone().unwrap_or_default(),
    }
}

/// The containers that the kubelet may call a plugin for, under today's names or earlier ones.
/// A record for any other could only take room from other pods.
fn device_users(spec: &PodSpec) -> impl Iterator<Item = (&str, Role)> + Clone {
    let users =
        pod_spec::members(spec).filter(|member| member.extended_resources().next().is_some());
    users.map(|member| (member.container.name.as_str(), member.role))
}

fn gpu_containers(dialects: &Dialects, pod: &Pod, spec: &PodSpec) -> Vec<GpuContainer> {
    let gpu_container = |member: pod_spec::Member| {
        let resources = member.extended_resources().filter(|name| dialects.covers(name));
        let resources: Vec<_> = resources.map(String::from).collect();
        let (name, role, position) = (member.container.name.clone(), member.role, member.position);
        let has_run = phase(pod) == Some("Running") || has_used_gpus(pod, |it| it == name);
        (!resources.is_empty()).then_some(GpuContainer { name, role, position, resources, has_run })
    };
    pod_spec::members(spec).filter_map(gpu_container).collect()
}

/// Such as `agent` or `scheduler`, for a pod that is labelled as one of the chart's.
pub fn component(pod: &Pod) -> Option<&str> {
    let label = |key| Some(pod.metadata.labels.as_ref()?.get(key)?.as_str());
    label("app.kubernetes.io/component")
        .filter(|_| label("app.kubernetes.io/name") == Some("aliquot"))
}

/// For one of the chart's pods, the name of its Helm release.
pub fn release(pod: &Pod) -> &str {
    pod.metadata
        .labels
        .as_ref()
        .and_then(|it| it.get("app.kubernetes.io/instance"))
        .map_or("aliquot", |it| it)
}

pub fn is_ready(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && condition(pod, "Ready").is_some_and(|it| it.status == "True")
}

/// Only a Node's report can make a pod count as its agent, so a forged label gains nothing.
fn is_running_agent(pod: &Pod) -> bool {
    component(pod) == Some("agent") && is_ready(pod)
}

pub fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
}

/// When it was given its node, in seconds since the epoch.
pub fn bound_at(pod: &Pod) -> Option<i64> {
    let scheduled = condition(pod, "PodScheduled").and_then(|it| it.last_transition_time.as_ref());
    Some(scheduled.or(pod.metadata.creation_timestamp.as_ref())?.0.as_second())
}

/// Its scheduler's latest account of why it has no node.
pub fn last_refusal(pod: &Pod) -> Option<&str> {
    condition(pod, "PodScheduled").filter(|it| it.status == "False")?.message.as_deref()
}

/// As in `the DaemonSet kube-system/plugin`.
pub fn owner(pod: &Pod) -> String {
    let PodRef { namespace, name, .. } = reference(pod);
    let owner = pod.metadata.owner_references.iter().flatten().next();
    let (kind, name) = owner.map_or(("pod", &name), |it| (&it.kind, &it.name));
    format!("the {kind} {namespace}/{name}")
}

pub fn state(dialects: &Dialects, pod: &Pod) -> PodState {
    let Some(spec) = pod.spec.as_ref().filter(|_| !has_ended(pod)) else { return PodState::Absent };
    let node = node_name(pod).map(String::from);
    let is_member = gang::is_member(&pod.metadata);
    let non_gpu = |node| {
        let meta = is_member.then(|| meta(pod).into());
        PodState::NonGpu { node, host: pod_spec::host(spec), meta }
    };
    if device_users(spec).next().is_none() && (node.is_some() || !is_member) {
        return match node {
            Some(node) if is_running_agent(pod) => PodState::Agent { node },
            Some(node) => non_gpu(node),
            None => PodState::Absent,
        };
    }
    let reading = request::read(dialects, &pod.metadata, spec);
    let refusal = reading.as_ref().err().map(ToString::to_string);
    // A pod with a bad annotation still waits, as that can be corrected.
    let lenient = |_| request::read_limits(dialects, &pod.metadata, spec, Constraints::default());
    let mut reading = reading.or_else(lenient).unwrap_or_default();
    reading.request.scope = pod_spec::scope(&pod.metadata, spec);
    let request = reading.as_the_kubelet_sees_it();
    let Some(node) = node else {
        let waits = (is_member || !request.is_empty()) && pod.metadata.deletion_timestamp.is_none();
        let mut pending = pending(pod, request);
        pending.selection.take_if(|_| refusal.is_some());
        return if waits { PodState::Unbound(pending) } else { PodState::Absent };
    };
    let PodRef { namespace, name, .. } = reference(pod);
    let name = format!("{namespace}/{name}");
    let (holder, resize) = match (assignment(pod), gpu_containers(dialects, pod, spec)) {
        (Some(Ok(it)), _) => (
            Holder::pod(&it, device_users(spec), &request),
            Resize::read(&pod.metadata, it, device_users(spec), &request).map(Box::new),
        ),
        (Some(Err(_)), _) => (Holder::unaccounted(HolderKind::Pod, &name), None),
        (None, gpu_containers) if gpu_containers.is_empty() => return non_gpu(node),
        (None, gpu_containers) => {
            let (theirs, constraints) =
                (dialects.without_default_memory(), request.constraints.clone());
            let asked =
                request::read_limits(&theirs, &pod.metadata, spec, constraints).unwrap_or_default();
            let asked = Request { scope: request.scope.clone(), ..asked.request };
            let (pending, none) = (pending(pod, request), Annotations::new());
            let annotations = pod.metadata.annotations.as_ref().unwrap_or(&none);
            let adoption = Adoption::read(dialects, name, gpu_containers, asked, annotations);
            let unassigned = UnassignedPod { node, pending, refusal, adoption };
            return PodState::Unassigned(Box::new(unassigned));
        }
    };
    let mobility = mobility::read(dialects, &pod.metadata, spec).filter(|_| refusal.is_none());
    let meta = PodMeta { resize, ..meta(pod) };
    PodState::Assigned { node, holder, meta, request, mobility: mobility.map(Box::new) }
}

/// kube-scheduler adds how its own remedies fared, and those see no shares.
pub fn own_part(refusal: &str) -> &str {
    let cut = [" no new claims to deallocate", " still not schedulable", " preemption: "]
        .into_iter()
        .filter_map(|it| refusal.find(it));
    &refusal[..cut.min().unwrap_or(refusal.len())]
}

#[cfg(test)]
mod tests {
    use aliquot_model::Device;
    use aliquot_model::DeviceId;
    use aliquot_model::Index;
    use aliquot_model::Mib;
    use aliquot_model::Minor;
    use aliquot_model::Vendor;
    use serde_json::{Value, json};

    use super::*;

    const RECORD: &str =
        r#"{"version":1,"containers":{"main":[{"id":"a","memoryMiB":9,"computeThousandths":0}]}}"#;

    fn verdict(gpus: u32, record: Option<&str>, status: Value, deleted: bool) -> &'static str {
        let pod = json!({
            "metadata": {
                "annotations": record.map(|text| json!({"aliquot.dev/assignment": text})),
                "deletionTimestamp": deleted.then_some("2026-01-01T00:00:00Z"),
            },
            "spec": {"nodeName": "ash", "containers": [
                {"name": "proxy"},
                {"name": "main", "resources": {"limits": {"nvidia.com/gpu": gpus}}},
            ]},
            "status": status,
        });
        holds(pod)
    }

    fn card() -> Device {
        Device::new(DeviceId("a".into()), Vendor::Nvidia, Index(0), Minor(0), "".into(), Mib(900))
    }

    fn holds(pod: Value) -> &'static str {
        let holder = match state(&Dialects::default(), &serde_json::from_value(pod).unwrap()) {
            PodState::Assigned { holder, .. } => holder,
            PodState::Unassigned(unassigned) if unassigned.adoption.has_run() => {
                unassigned.adoption.holder(None, [card()].iter()).unwrap()
            }
            _ => return "nothing",
        };
        match holder.unaccounted {
            None if holder.allocation.iter().next().is_none() => "nothing",
            None => "its cards",
            Some(_) => "any card",
        }
    }

    #[test]
    fn a_pod_with_an_amount_and_no_count_was_given_nothing() {
        let pod = json!({
            "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": 9}}}]},
            "status": {"containerStatuses": [{"name": "main", "state": {"running": {}}}]},
        });
        assert_eq!(holds(pod), "nothing");
    }

    #[test]
    fn a_pod_keeps_its_cards_when_its_resource_is_renamed_or_its_annotations_are_spoilt() {
        for (resource, list) in [("example.com/old", "0"), ("nvidia.com/gpu", "none")] {
            let pod = json!({
                "metadata": {"annotations": {"aliquot.dev/assignment": RECORD, "nvidia.com/use-gpuindexes": list}},
                "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {resource: 1}}}]},
            });
            assert_eq!(holds(pod), "its cards", "{resource}");
        }
    }

    #[test]
    fn a_bound_pod_holds_what_it_could_be_using() {
        let running =
            |name| json!({"containerStatuses": [{"name": name, "state": {"running": {}}}]});
        let cases = [
            ("not yet started", 1, Some(RECORD), json!({}), false, "its cards"),
            ("in its grace period", 1, Some(RECORD), running("main"), true, "its cards"),
            ("ended", 1, Some(RECORD), json!({"phase": "Failed"}), false, "nothing"),
            ("a garbled record", 1, Some("{"), json!({}), false, "any card"),
            ("another plugin's pod", 1, None, running("main"), false, "any card"),
            ("held back by the agent", 1, None, running("proxy"), false, "nothing"),
            ("a record but no request", 0, Some(RECORD), running("main"), false, "nothing"),
        ];
        for (case, gpus, record, status, deleted, holds) in cases {
            assert_eq!(verdict(gpus, record, status, deleted), holds, "{case}");
        }
    }

    #[test]
    fn a_sibling_that_ran_with_no_gpu_does_not_close_the_node() {
        let asking =
            |name, resource: &str| json!({"name": name, "resources": {"limits": {resource: 1}}});
        let containers = [asking("side", "nvidia.com/gpumem"), asking("main", "nvidia.com/gpu")];
        let pod = json!({
            "spec": {"nodeName": "ash", "containers": containers},
            "status": {"containerStatuses": [{"name": "side", "state": {"running": {}}}]},
        });
        assert_eq!(holds(pod), "nothing");
    }

    #[test]
    fn an_adopted_pod_keeps_its_mutex_and_no_default_shrinks_it() {
        let load = |annotations: Value, limits: Value| {
            let pod = json!({
                "metadata": {"annotations": annotations},
                "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": limits}}]},
            });
            let requests =
                aliquot_model::config::Requests { default_memory: Mib(100), ..Default::default() };
            let state =
                state(&Dialects::new(&requests).unwrap(), &serde_json::from_value(pod).unwrap());
            let PodState::Unassigned(unassigned) = state else { panic!() };
            let seen = [("main".to_owned(), vec![card().id])].into();
            unassigned
                .adoption
                .holder(Some(&seen), [card()].iter())
                .unwrap()
                .allocation
                .on(&card().id)
        };
        assert_eq!(load(json!({}), json!({"nvidia.com/gpu": 1})).memory, Mib(900));
        let share = json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 200});
        assert!(!load(json!({}), share.clone()).exclusive);
        assert!(load(json!({"hami.io/gpu-scheduler-policy": "mutex"}), share).exclusive);
    }

    #[test]
    fn only_a_gpu_pod_that_the_kubelet_failed_and_that_has_been_replaced_is_discarded() {
        let verdict = |owner: &str, reason: &str, key: &str| {
            let owner =
                json!({"apiVersion": "", "kind": owner, "name": "", "uid": "", "controller": true});
            let metadata = json!({"ownerReferences": [owner], "annotations": {key: RECORD}});
            let pod =
                json!({"metadata": metadata, "status": {"phase": "Failed", "reason": reason}});
            is_discarded(&serde_json::from_value(pod).unwrap())
        };
        let (failed, ours) = ("UnexpectedAdmissionError", "aliquot.dev/assignment");
        assert!(verdict("ReplicaSet", failed, ours));
        assert!(!verdict("Job", failed, ours) && !verdict("ReplicaSet", "Evicted", ours));
        assert!(!verdict("ReplicaSet", failed, "note"));
    }
}
