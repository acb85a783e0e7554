//! What a Pod means for the books.

use aliquot_core::assignment::Assignment;
use aliquot_core::books::{Claim, Holding, PodUid};
use aliquot_core::dialect::Dialects;
use aliquot_core::ledger::{PodRef, PodState, Unbound};
use aliquot_core::load::Footprint;
use aliquot_core::record::RecordError;
use aliquot_core::request::{Request, Role};
use aliquot_core::wishes::Wishes;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodSpec};

use crate::{quota, spec};

pub fn uid(pod: &Pod) -> PodUid {
    PodUid(pod.metadata.uid.clone().unwrap_or_default())
}

pub fn reference(pod: &Pod) -> PodRef {
    PodRef {
        uid: uid(pod),
        namespace: crate::namespace(&pod.metadata),
        name: pod.metadata.name.clone().unwrap_or_default(),
    }
}

pub fn assignment(pod: &Pod) -> Option<Result<Assignment, RecordError>> {
    crate::record(&pod.metadata)
}

/// The kubelet reports these phases only once every container has stopped. A pod that is being
/// deleted has not ended: it uses its cards for as long as its grace period lasts.
pub fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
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

pub fn unbound(pod: &Pod, request: Request) -> Unbound {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    Unbound {
        pod: reference(pod),
        request,
        priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
        created: pod.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
        parked: conditions
            .any(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable")),
        has_preferences: pod.spec.as_ref().is_some_and(spec::has_preferences),
    }
}

/// What its record gives it, whatever its limits and annotations say.
pub fn footprint(pod: &Pod) -> Footprint {
    match (assignment(pod), &pod.spec) {
        (Some(Ok(assignment)), Some(spec)) => Footprint::new(&assignment, device_users(spec)),
        _ => Footprint::default(),
    }
}

/// The containers that the kubelet may call a plugin for, under today's names or earlier ones.
/// A record for any other could only take room from other pods.
fn device_users(spec: &PodSpec) -> impl Iterator<Item = (&str, Role)> + Clone {
    let users = spec::members(spec).filter(|member| {
        let limits = member.container.resources.iter().flat_map(|it| it.limits.iter().flatten());
        limits.into_iter().any(|(name, amount)| name.contains('/') && amount.0 != "0")
    });
    users.map(|member| (member.container.name.as_str(), member.role))
}

pub fn state(dialects: &Dialects, pod: &Pod) -> PodState {
    let Some(spec) = pod.spec.as_ref().filter(|_| !has_ended(pod)) else { return PodState::Absent };
    // A pod with a bad annotation still waits, as that can be corrected.
    let request = spec::read(dialects, &pod.metadata, spec)
        .or_else(|_| spec::read_limits(dialects, &pod.metadata, spec, Wishes::default()))
        .map(spec::PodReading::as_the_kubelet_sees_it);
    let Some(node) = spec.node_name.clone().filter(|name| !name.is_empty()) else {
        return match request {
            Ok(request) if !request.is_empty() && pod.metadata.deletion_timestamp.is_none() => {
                PodState::Unbound(unbound(pod, request))
            }
            _ => PodState::Absent,
        };
    };
    let holding = match (assignment(pod), request) {
        _ if device_users(spec).next().is_none() => return PodState::Absent,
        (Some(Ok(assignment)), request) => {
            let request = Request {
                tenant: quota::tenant(&pod.metadata, spec),
                ..request.unwrap_or_default()
            };
            Holding::Cards(Claim::new(&assignment, device_users(spec), &request))
        }
        // It has no GPU, or bypassed the scheduler, and the agent keeps it from starting.
        (None, Ok(request)) if !has_used_gpus(pod, |name| request.vendor_of(name).is_some()) => {
            return PodState::Absent;
        }
        (None, Err(_))
            if pod.status.as_ref().is_none_or(|it| it.phase.as_deref() != Some("Running")) =>
        {
            return PodState::Absent;
        }
        _ => {
            let PodRef { namespace, name, .. } = reference(pod);
            Holding::Unknown { pod: format!("{namespace}/{name}") }
        }
    };
    PodState::Bound { node, holding }
}

#[cfg(test)]
mod tests {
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
        match state(&Dialects::default(), &serde_json::from_value(pod).unwrap()) {
            PodState::Bound { holding: Holding::Cards(_), .. } => "its cards",
            PodState::Bound { holding: Holding::Unknown { .. }, .. } => "any card",
            PodState::Absent | PodState::Unbound(_) => "nothing",
        }
    }

    #[test]
    fn a_pod_with_an_amount_and_no_count_was_given_nothing() {
        let pod = json!({
            "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": 9}}}]},
            "status": {"containerStatuses": [{"name": "main", "state": {"running": {}}}]},
        });
        assert_eq!(
            state(&Dialects::default(), &serde_json::from_value(pod).unwrap()),
            PodState::Absent
        );
    }

    #[test]
    fn a_pod_keeps_its_cards_when_its_resource_is_renamed_or_its_annotations_are_spoilt() {
        for (resource, list) in [("example.com/old", "0"), ("nvidia.com/gpu", "none")] {
            let pod = json!({
                "metadata": {"annotations": {"aliquot.dev/assignment": RECORD, "nvidia.com/use-gpuindexes": list}},
                "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {resource: 1}}}]},
            });
            let state = state(&Dialects::default(), &serde_json::from_value(pod).unwrap());
            assert!(
                matches!(state, PodState::Bound { holding: Holding::Cards(_), .. }),
                "{state:?}"
            );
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
}
