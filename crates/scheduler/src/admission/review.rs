//! Decides what happens to a GPU pod, a workload that makes them or their quota, at `kubectl apply`.

use aliquot_cluster::autoscaling::stand_in::NO_SCALE_UP;
use aliquot_cluster::names::TASK_PRIORITY;
use aliquot_cluster::request::{self, PodReading};
use aliquot_cluster::rules::Rules;
use aliquot_cluster::{gang, mistakes, pod_spec, quota, workload};
use aliquot_model::{Assignment, Record, Vendor};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec, ResourceQuotaSpec};
use kube::ResourceExt;
use kube::core::DynamicObject;
use kube::core::admission::AdmissionRequest;
use serde::Deserialize;
use serde_json::json;

use super::verdict::Verdict;
use super::visibility;

/// The scheduler names that express no choice of a pod's author.
pub const UNNAMED: [&str; 2] = ["default-scheduler", "hami-scheduler"];

/// `runtime_class` is for the NVIDIA pods that name none.
pub fn review(
    request: &AdmissionRequest<DynamicObject>,
    rules: &Rules,
    runtime_class: Option<&str>,
) -> Result<Verdict, String> {
    let kind = request.kind.kind.as_str();
    let template_of = |object: &DynamicObject| {
        let part = object.data.pointer(workload::template_pointer(kind)?)?;
        let PodTemplateSpec { metadata, spec } = PodTemplateSpec::deserialize(part).ok()?;
        Some((
            if kind == "Pod" { object.metadata.clone() } else { metadata.unwrap_or_default() },
            spec?,
        ))
    };
    let mut verdict = Verdict::default();
    let Some(object) = &request.object else { return Ok(verdict) };
    if kind == "ResourceQuota" {
        let spec = ResourceQuotaSpec::deserialize(&object.data["spec"]).unwrap_or_default();
        quota::read(&rules.dialects, &spec, &mut verdict.warnings);
    }
    let Some((metadata, spec)) = template_of(object) else { return Ok(verdict) };
    verdict.warnings.extend(mistakes::of_workload(&rules.dialects, kind, &json!(object)));
    match mistakes::review(&rules.dialects, &metadata, &spec) {
        Ok(reading) if kind == "Pod" => Ok(route(object, &spec, reading, rules, runtime_class)),
        Ok(reading) => {
            Ok(Verdict { warnings: [verdict.warnings, reading.warnings].concat(), ..verdict })
        }
        Err(refused) => {
            // A workload from before Aliquot must stay free to be scaled down and deleted.
            let old = request.old_object.as_ref().and_then(template_of);
            let earlier = old.and_then(|(metadata, spec)| {
                request::read(&rules.dialects, &metadata, &spec).err()
            });
            if earlier.as_ref() == Some(&refused) {
                return Ok(Verdict { warnings: vec![refused.to_string()], ..verdict });
            }
            Err(refused.to_string())
        }
    }
}

fn route(
    pod: &DynamicObject,
    spec: &PodSpec,
    reading: PodReading,
    rules: &Rules,
    runtime_class: Option<&str>,
) -> Verdict {
    let PodReading { request, missing_counts, priorities, warnings } = reading;
    let mut verdict = Verdict { patch: Vec::new(), warnings };
    // It comes along when a running pod's manifest is applied again, or restored from a backup.
    if pod.annotations().contains_key(Assignment::NAME) {
        verdict.remove("/metadata/annotations", Assignment::NAME);
    }

    let has_share = request.asks.iter().any(|it| !it.ask.is_whole() && it.ask.profile.is_none());
    let (key, value) = NO_SCALE_UP;
    let unscaled = has_share && !rules.pools.is_empty() && !pod.annotations().contains_key(key);
    let group = gang::native(&pod.data["spec"]).map(|it| (gang::NATIVE, it));
    let added: Vec<_> =
        unscaled.then(|| (key, value.to_owned())).into_iter().chain(group).collect();
    if pod.metadata.annotations.is_none() && !added.is_empty() {
        verdict.set("/metadata", "annotations", json!({}));
    }
    added.into_iter().for_each(|(key, value)| verdict.set("/metadata/annotations", key, value));

    // HAMi's webhook may have been called before ours.
    let named = spec.scheduler_name.as_deref().unwrap_or(UNNAMED[0]);
    let is_unrouted =
        UNNAMED.contains(&named) && !rules.config.profiles.iter().any(|ours| ours == named);
    if let Some(profile) = rules.config.profiles.first().filter(|_| is_unrouted) {
        verdict.set("/spec", "schedulerName", profile.as_str());
    }

    for (member, count) in missing_counts {
        verdict.set(&format!("{}/resources/limits", member.pointer()), &count, "1");
    }
    let lacks_class = request.wants(Vendor::Nvidia) && spec.runtime_class_name.is_none();
    if let Some(class) = runtime_class.filter(|_| lacks_class) {
        verdict.set("/spec", "runtimeClassName", class);
    }

    for member in pod_spec::members(spec).filter(|_| request.wants(Vendor::Nvidia)) {
        let Container { name, env, .. } = member.container;
        let (pointer, has_cards) =
            (member.pointer(), request.vendor_of(name) == Some(Vendor::Nvidia));
        let void = visibility::take_over((name, &pointer), env.as_deref(), has_cards, &mut verdict);
        let priority = (priorities.iter().find(|(owner, _)| owner == name))
            .filter(|_| env.iter().flatten().all(|variable| variable.name != TASK_PRIORITY))
            .map(|(_, priority)| (TASK_PRIORITY, priority.to_string()));
        verdict.add_variables(&pointer, env.as_deref(), void.into_iter().chain(priority));
    }
    verdict
}

#[cfg(test)]
mod tests {
    use aliquot_cluster::names::VISIBLE_DEVICES;
    use aliquot_model::Config;
    use serde_json::Value;

    use super::*;

    /// The object as it is stored, and the warnings.
    fn admit(mut object: Value, old: Option<&Value>) -> Result<(Value, Vec<String>), String> {
        let profiles = vec!["aliquot".into(), "second".into()];
        let config = Rules::new(Config { profiles, ..Config::default() }).unwrap();
        let request = json!({
            "uid": "1", "name": "", "operation": "CREATE", "userInfo": {}, "dryRun": false,
            "kind": {"group": "", "version": "v1", "kind": object["kind"]},
            "resource": {"group": "", "version": "v1", "resource": ""},
            "object": object, "oldObject": old,
        });
        let verdict = review(&serde_json::from_value(request).unwrap(), &config, Some("nvidia"))?;
        json_patch::patch(&mut object, &verdict.patch).unwrap();
        Ok((object, verdict.warnings))
    }

    fn pod(limits: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": {
            "schedulerName": "default-scheduler",
            "initContainers": [{"name": "plain"}, {"name": "warm-up", "resources": {"limits": limits}}],
            "containers": [{"name": "main"}],
        }})
    }

    #[test]
    fn a_gpu_pod_is_routed_and_completed() {
        let (pod, warnings) = admit(pod(json!({"nvidia.com/gpumem": "3k"})), None).unwrap();
        assert_eq!(pod["spec"]["schedulerName"], "aliquot");
        assert_eq!(pod["spec"]["runtimeClassName"], "nvidia");
        assert_eq!(pod["spec"]["initContainers"][1]["resources"]["limits"]["nvidia.com/gpu"], "1");
        assert!(warnings.is_empty());
    }

    #[test]
    fn an_amd_pod_gets_no_nvidia_runtime() {
        let (pod, _) = admit(pod(json!({"amd.com/gpu": "1"})), None).unwrap();
        assert_eq!(pod["spec"].get("runtimeClassName"), None);
    }

    #[test]
    fn a_named_scheduler_is_kept_unless_hamis_webhook_named_it() {
        for (name, routed) in
            [("hami-scheduler", "aliquot"), ("second", "second"), ("volcano", "volcano")]
        {
            let mut pod = pod(json!({"nvidia.com/gpu": "1"}));
            pod["spec"]["schedulerName"] = name.into();
            assert_eq!(admit(pod, None).unwrap().0["spec"]["schedulerName"], routed);
        }
    }

    #[test]
    fn a_pod_cannot_bring_its_own_cards() {
        let mut pod = pod(json!({"nvidia.com/gpu": "1"}));
        let all = json!({"name": VISIBLE_DEVICES, "value": "all"});
        pod["spec"]["initContainers"][1]["env"] = json!([all, {"name": "KEPT"}, all]);
        pod["metadata"]["annotations"] = json!({Assignment::NAME: "{}", "kept": ""});
        pod["spec"]["containers"][0]["env"] = json!([all]);
        let (pod, _) = admit(pod, None).unwrap();
        let void = json!([{"name": VISIBLE_DEVICES, "value": "void"}]);
        assert_eq!(
            [&pod["spec"]["initContainers"][0]["env"], &pod["spec"]["containers"][0]["env"]],
            [&void; 2]
        );
        assert_eq!(
            admit(pod.clone(), None).unwrap(),
            (pod.clone(), Vec::new()),
            "a second call changes nothing"
        );
        assert_eq!(pod["spec"]["initContainers"][1]["env"], json!([{"name": "KEPT"}]));
        assert_eq!(pod["metadata"]["annotations"], json!({"kept": ""}));
    }

    #[test]
    fn a_priority_becomes_a_variable_once() {
        let (pod, _) =
            admit(pod(json!({"nvidia.com/gpu": "1", "nvidia.com/priority": "0"})), None).unwrap();
        assert_eq!(
            pod["spec"]["initContainers"][1]["env"],
            json!([{"name": TASK_PRIORITY, "value": "0"}])
        );
        assert_eq!(admit(pod.clone(), None).unwrap().0, pod);
    }

    #[test]
    fn privilege_is_judged_for_each_container() {
        let with_privilege = |list: &str, at: usize, limits| {
            let mut pod = pod(limits);
            pod["spec"][list][at]["securityContext"] = json!({"privileged": true});
            admit(pod, None).map(|(_, warnings)| warnings.concat())
        };
        let (share, whole) = (json!({"nvidia.com/gpumem": "500"}), json!({"nvidia.com/gpu": "1"}));
        let refusal = with_privilege("initContainers", 1, share.clone()).unwrap_err();
        assert!(refusal.contains("warm-up") && refusal.contains("drop `privileged`"), "{refusal}");
        assert!(with_privilege("initContainers", 1, whole).unwrap().contains("warm-up"));
        assert!(
            with_privilege("containers", 0, share).unwrap().contains("\"main\": it is privileged")
        );
    }

    #[test]
    fn a_bad_annotation_is_refused_on_a_gpu_pod_and_on_its_template() {
        let annotated = |limits| {
            let mut pod = pod(limits);
            pod["metadata"]["annotations"] = json!({"hami.io/gpu-scheduler-policy": "binpak"});
            pod
        };
        let gpu_pod = annotated(json!({"nvidia.com/gpu": "1"}));
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {}, "spec": {"template": gpu_pod}});
        for object in [gpu_pod, job] {
            assert!(admit(object, None).unwrap_err().contains("\"binpak\" is not a policy"));
        }
        assert!(admit(annotated(json!({})), None).is_ok());
    }

    #[test]
    fn a_quota_in_bytes_gets_a_warning() {
        let hard = json!({"limits.nvidia.com/gpumem": "32Gi", "limits.amd.com/gpumem": "2M", "limits.memory": "1Ti"});
        let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {}, "spec": {"hard": hard}});
        let (_, warnings) = admit(quota, None).unwrap();
        assert!(matches!(&warnings[..], [only] if only.ends_with("write 32768")), "{warnings:?}");
    }

    #[test]
    fn a_workload_is_refused_unless_it_already_had_the_mistake() {
        let template = pod(json!({"nvidia.com/gpumem": "16Gi"}));
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {}, "spec": {"template": template}});
        assert!(admit(job.clone(), None).unwrap_err().ends_with("write 16384"));
        assert_eq!(admit(job.clone(), Some(&job)).unwrap().0, job);
    }
}
