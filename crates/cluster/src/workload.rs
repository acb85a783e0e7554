//! The kinds that make Pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// The name of a pod's Deployment, and the hash of its template. The pod names only its ReplicaSet,
/// whose name is made of those two.
pub fn deployment_of(pod: &ObjectMeta) -> Option<(&str, &str)> {
    let owner = pod.owner_references.as_ref()?.iter().find(|owner| owner.kind == "ReplicaSet")?;
    let hash = pod.labels.as_ref()?.get("pod-template-hash")?;
    Some((owner.name.strip_suffix(hash)?.strip_suffix('-')?, hash))
}

/// What its owner would call the thing that a pod is part of, as in `Deployment/web`.
pub fn of_pod(pod: &ObjectMeta) -> String {
    let Some(owner) = crate::object::controller(pod) else {
        return format!("Pod/{}", pod.name.as_deref().unwrap_or_default());
    };
    // A CronJob ends each Job's name with the minute since the epoch.
    let is_a_minute =
        |it: &str| it.len() == 8 && it.starts_with(['2', '3']) && it.parse::<u32>().is_ok();
    match (deployment_of(pod), owner.name.rsplit_once('-')) {
        (Some((name, _)), _) => format!("Deployment/{name}"),
        (_, Some((name, end))) if owner.kind == "Job" && is_a_minute(end) => {
            format!("CronJob/{name}")
        }
        _ => format!("{}/{}", owner.kind, owner.name),
    }
}

/// The JSON pointer to what has the pods' `metadata` and `spec`, in an object of this kind.
pub fn template_pointer(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "Pod" => "",
        "Deployment"
        | "ReplicaSet"
        | "ReplicationController"
        | "StatefulSet"
        | "DaemonSet"
        | "Job" => "/spec/template",
        "CronJob" => "/spec/jobTemplate/spec/template",
        _ => return None,
    })
}
