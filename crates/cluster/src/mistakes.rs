//! What Kubernetes accepts, and does not do what its author meant. Each warning says what to write.

use aliquot_model::request::constraints;
use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use crate::dialect::set::Dialects;
use crate::request::{PodReading, Refused, read};
use crate::{elastic, gang, mobility, names, pod_spec, workload};

/// KAI Scheduler's annotations, and what each is here.
const KAI: [(&str, &str); 3] = [
    ("gpu-memory", "nvidia.com/gpumem, in MiB"),
    ("gpu-fraction", "nvidia.com/gpumem-percentage, from 1 to 100"),
    ("gpu-fraction-num-devices", "nvidia.com/gpu"),
];

/// These only look like ours: the vendors' resources for virtual machines, and a note of Volcano's.
const LOOKALIKES: [&str; 4] =
    ["nvidia.com/pgpu", "amd.com/gpu_vf", "amd.com/gpu_pf", "volcano.sh/vgpu-node"];

const MIG: &str = "nvidia.com/mig";

/// The one of `known` that `written` was probably meant to be, if it is not one itself.
pub(crate) fn meant<'a>(
    written: &str,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Option<&'a str> {
    let parts = |key: &str| {
        let (domain, name) = key.split_once('/').unwrap_or(("", key));
        let owner = domain.split('.').next().unwrap_or_default().to_lowercase();
        let name = name.to_lowercase().replace(['-', '_', '.'], "");
        let is_memory = !owner.is_empty() && ["mem", "memory", "vram", "gpuvram"].contains(&&*name);
        (owner, if is_memory { "gpumem".to_owned() } else { name })
    };
    let (owner, name) = parts(written);
    let is_peers =
        ["", "hami", "aliquot"].contains(&&*owner) || known.clone().any(|it| parts(it).0 == owner);
    let distance = |key: &&str| {
        let (own, proper) = parts(key);
        let typos = strsim::osa_distance(&name, &proper);
        // Every name begins with `gpu`, so only a longer stem tells anything.
        let is_cut = name.len().min(proper.len()) > 5
            && (name.starts_with(&proper) || proper.starts_with(&name) || proper.ends_with(&name));
        let is_near = typos <= if proper.len() > 5 { 2 } else { 1 };
        match strsim::osa_distance(&owner, &own) {
            0 if is_near || is_cut => Some((0, typos)),
            1 if is_near => Some((1, typos)),
            _ => (typos == 0 && is_peers).then_some((2, 0)),
        }
    };
    let near = known.clone().filter_map(|key| Some((distance(&key)?, key)));
    let nearest = near.min_by_key(|(distance, _)| *distance)?.1;
    known.chain(LOOKALIKES).all(|key| key != written).then_some(nearest)
}

/// For a resource with the two numbers of a MIG profile, and not its spelling.
pub(crate) fn meant_profile(written: &str) -> Option<String> {
    let rest = written.strip_prefix(MIG)?.to_lowercase();
    let numbers: Vec<_> =
        rest.split(|it: char| !it.is_ascii_digit()).filter(|it| !it.is_empty()).collect();
    let ([slices, size], letters) =
        (numbers.try_into().ok()?, rest.replace(|it: char| !it.is_alphabetic(), ""));
    let proper = format!("{MIG}-{slices}g.{size}gb");
    (["g", "gg", "ggb", "ggi", "ggib", "gb"].contains(&&*letters) && proper != written)
        .then_some(proper)
}

/// For a resource that no node offers.
pub(crate) fn meant_resource(dialects: &Dialects, written: &str) -> Option<String> {
    let partition = written.starts_with("amd.com/").then(|| written.replace("px-nps", "px_nps"));
    let by_name = || meant(written, dialects.resources()).filter(|_| !dialects.covers(written));
    meant_profile(written)
        .or(partition.filter(|it| it != written))
        .or_else(|| by_name().map(String::from))
}

/// Every annotation that is read from a pod.
fn annotations() -> impl Iterator<Item = &'static str> + Clone {
    constraints::keys().chain(gang::ANNOTATIONS).chain([
        mobility::MOVABLE,
        elastic::RESIZE,
        elastic::MEMORY_LIMIT,
        elastic::RECLAIM_WHEN_IDLE,
    ])
}

fn is_constraint(key: &str) -> bool {
    annotations().any(|it| it == key)
}

fn of_annotation(dialects: &Dialects, key: &str) -> Option<String> {
    let limits = "a container's resources.limits";
    let advice =
        if is_constraint(key) || key == <elastic::ResizeStatus as aliquot_model::Record>::NAME {
            return None;
        } else if let Some((_, ours)) = KAI.iter().find(|(kais, _)| *kais == key) {
            format!("it is KAI Scheduler's, and books no GPU here; in {limits}, write {ours}")
        } else if dialects.has(key) {
            format!("it is a resource, and does nothing as an annotation; move it to {limits}")
        } else if let Some(proper) = meant(key, annotations()) {
            format!("it is ignored; write {proper}")
        } else {
            let resource = meant_resource(dialects, key).filter(|_| key.contains('/'))?;
            format!("it is ignored; in {limits}, write {resource}")
        };
    Some(format!("annotation {key}: {advice}"))
}

/// Those of HAMi's library.
fn of_variable(EnvVar { name, value, .. }: &EnvVar) -> Option<String> {
    let is_policy = |it: &str| ["default", "force", "disable"].contains(&&*it.to_lowercase());
    let advice = match (name.trim_end_matches(|it: char| it == '_' || it.is_ascii_digit()), value) {
        ("CUDA_DEVICE_MEMORY_LIMIT", _) => "in its resources.limits, write nvidia.com/gpumem",
        ("CUDA_DEVICE_SM_LIMIT", _) => "in its resources.limits, write nvidia.com/gpucores",
        (names::UTILIZATION_POLICY, Some(value)) if !is_policy(value) => {
            "for a hard cap, set it to force"
        }
        _ => return None,
    };
    Some(format!("its {name} is ignored; {advice}"))
}

/// For a pod or a pod template, whether or not it gets a GPU.
pub fn of_pod(dialects: &Dialects, metadata: &ObjectMeta, spec: &PodSpec) -> Vec<String> {
    let annotations = metadata.annotations.iter().flatten();
    let mut found: Vec<_> =
        annotations.filter_map(|(key, _)| of_annotation(dialects, key)).collect();
    for (key, _) in metadata.labels.iter().flatten() {
        let is_annotated = metadata.annotations.as_ref().is_some_and(|it| it.contains_key(key));
        if is_constraint(key) && !is_annotated {
            found.push(format!(
                "label {key}: it does nothing as a label; move it to the annotations"
            ));
        }
    }
    for pod_spec::Member { container, .. } in pod_spec::members(spec) {
        let advice = container.env.iter().flatten().filter_map(of_variable);
        found.extend(advice.map(|it| format!("container {:?}: {it}", container.name)));
        let lists = container.resources.iter().flat_map(|it| [&it.limits, &it.requests]);
        let names = lists.flatten().flat_map(|list| list.keys());
        for name in std::collections::BTreeSet::from_iter(names) {
            let advice = match is_constraint(name) {
                true => Some("it is an annotation; move it to the pod's annotations".to_owned()),
                false => meant_resource(dialects, name)
                    .map(|it| format!("Aliquot does not read it; write {it}")),
            };
            found.extend(advice.map(|it| format!("container {:?}: {name}: {it}", container.name)));
        }
    }
    found
}

/// The annotations that are on a workload, or on a CronJob's Job, and not on its pods.
pub fn of_workload(dialects: &Dialects, kind: &str, object: &Value) -> Vec<String> {
    let Some(template) = workload::template_pointer(kind).filter(|it| !it.is_empty()) else {
        return Vec::new();
    };
    let annotations = |at: &str| object.pointer(&format!("{at}/metadata/annotations"))?.as_object();
    let path = template[1..].replace('/', ".");
    let advice = |(key, value): (&String, &Value)| {
        let is_on_pods = annotations(template).and_then(|it| it.get(key)) == Some(value);
        let proper =
            self::annotations().find(|it| it == key).or_else(|| meant(key, self::annotations()));
        let misplaced = proper.map(|proper| {
            format!("annotation {key}: it has no effect on a {kind}; write {proper} in {path}.metadata.annotations")
        });
        misplaced.or_else(|| of_annotation(dialects, key)).filter(|_| !is_on_pods)
    };
    ["", "/spec/jobTemplate"]
        .into_iter()
        .filter_map(annotations)
        .flatten()
        .filter_map(advice)
        .collect()
}

/// The same, for whoever shows the warnings to the pod's author.
pub fn review<'a>(
    dialects: &Dialects,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
) -> Result<PodReading<'a>, Refused> {
    let mut pod = read(dialects, metadata, spec)?;
    pod.warnings.extend(of_pod(dialects, metadata, spec));
    Ok(pod)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn warnings(place: &str, key: &str) -> String {
        let entry = |here: &str| if place == here { json!({key: "1"}) } else { json!({}) };
        let metadata = json!({"annotations": entry("annotation"), "labels": entry("label")});
        let spec =
            json!({"containers": [{"name": "main", "resources": {"limits": entry("limit")}}]});
        let (metadata, spec) = (from_value(metadata).unwrap(), from_value(spec).unwrap());
        of_pod(&Dialects::default(), &metadata, &spec).join("\n")
    }

    #[test]
    fn a_variable_of_hamis_that_does_nothing_is_told_what_does() {
        let advice = |name: &str, value: &str| {
            of_variable(&from_value(json!({"name": name, "value": value})).unwrap())
        };
        assert!(
            advice("CUDA_DEVICE_MEMORY_LIMIT_0", "2000m").unwrap().ends_with("nvidia.com/gpumem")
        );
        assert!(advice(names::UTILIZATION_POLICY, "forced").unwrap().ends_with("set it to force"));
        assert_eq!(advice(names::UTILIZATION_POLICY, "FORCE"), None);
    }

    #[test]
    fn each_mistake_is_told_what_to_write() {
        let cases = [
            ("annotation", "nvidia.com/gpumem", "move it to a container's resources.limits"),
            ("annotation", "nvidia.com/gpu-memory", "resources.limits, write nvidia.com/gpumem"),
            ("annotation", "gpu-memory", "write nvidia.com/gpumem, in MiB"),
            ("annotation", "nvidia.com/gputype", "write nvidia.com/use-gputype"),
            ("limit", "nvidia.com/vram", "write nvidia.com/gpumem"),
            ("limit", "hami.io/gpumem", "write nvidia.com/gpumem"),
            ("limit", "nvidia.com/mig-1g-10gb", "write nvidia.com/mig-1g.10gb"),
            ("limit", "amd.com/cpx-nps4", "write amd.com/cpx_nps4"),
            ("annotation", "gpu-fraction", "write nvidia.com/gpumem-percentage, from 1 to 100"),
            ("annotation", "amd.com/nouse-gpuuuid", "write amd.com/nouse-gpu-uuid"),
            ("annotation", "nvidia.com/use-gpuindex", "write nvidia.com/use-gpuindexes"),
            ("annotation", "nvidia.com/use_GPUtype", "write nvidia.com/use-gputype"),
            ("annotation", "nvidia.com/no-use-gputype", "write nvidia.com/nouse-gputype"),
            ("annotation", "hami.io/use-gputype", "write nvidia.com/use-gputype"),
            ("annotation", "nvidia.com/gpu-scheduler-policy", "write hami.io/gpu-scheduler-policy"),
            ("annotation", "hami.io/gpu-schedule-policy", "write hami.io/gpu-scheduler-policy"),
            ("label", "nvidia.com/use-gputype", "move it to the annotations"),
            ("limit", "nvidia.com/numa-bind", "move it to the pod's annotations"),
            ("limit", "nvidia.com/gpus", "write nvidia.com/gpu"),
            ("limit", "nvida.com/gpu", "write nvidia.com/gpu"),
            ("limit", "nvidia.io/gpu", "write nvidia.com/gpu"),
            ("limit", "nvidia.com/gpumemory", "write nvidia.com/gpumem"),
            ("limit", "nvidia.com/gpucore", "write nvidia.com/gpucores"),
            ("limit", "nvidia.com/gpumem-percent", "write nvidia.com/gpumem-percentage"),
            ("limit", "nvidia.com/mig_1g.5gb", "write nvidia.com/mig-1g.5gb"),
            ("limit", "amd.com/gpumem-percentage", "write amd.com/gpumem"),
            ("limit", "volcano.sh/vgpu-mem", "write volcano.sh/vgpu-memory"),
            ("limit", "tencent.com/vcuda-cores", "write tencent.com/vcuda-core"),
        ];
        for (place, key, advice) in cases {
            let told = warnings(place, key);
            assert!(told.contains(key) && told.ends_with(advice), "{key}: {told}");
        }
    }

    #[test]
    fn what_is_right_or_another_programs_gets_no_warning() {
        let dialects = Dialects::default();
        let others = [
            "cpu",
            "memory",
            "nvidia.com/gpu.shared",
            "nvidia.com/pgpu",
            "nvidia.com/hostdev",
            "nvidia.com/mig-1g.5gb",
            "amd.com/nic",
            "gpu.intel.com/i915",
            "aliyun.com/gpu-mem",
            "example.com/gpu",
        ];
        for key in dialects.resources().chain(others) {
            assert_eq!(warnings("limit", key), "", "{key}");
        }
        let others = [
            "hami.io/bind-time",
            "hami.io/vgpu-time",
            "volcano.sh/vgpu-node",
            "volcano.sh/vgpu-time",
            "volcano.sh/queue-name",
            "tencent.com/gpu-assigned",
            "example.com/use-gpus",
            "priority",
        ];
        for key in constraints::keys().chain(others).chain(crate::adoption::record_keys()) {
            assert_eq!(warnings("annotation", key), "", "{key}");
        }
    }

    #[test]
    fn an_annotation_on_a_workload_belongs_on_its_pods() {
        let marked = json!({"annotations": {"nvidia.com/use-gputype": "A10"}});
        let told = |kind, object| of_workload(&Dialects::default(), kind, &object).concat();
        let on_deployment = told("Deployment", json!({"metadata": marked}));
        assert!(
            on_deployment.ends_with("in spec.template.metadata.annotations"),
            "{on_deployment}"
        );
        let on_job = told("CronJob", json!({"spec": {"jobTemplate": {"metadata": marked}}}));
        assert!(on_job.contains("in spec.jobTemplate.spec.template.metadata"), "{on_job}");
        let on_both = json!({"metadata": marked, "spec": {"template": {"metadata": marked}}});
        assert_eq!([told("Job", on_both), told("Pod", json!({"metadata": marked}))], ["", ""]);
    }
}
