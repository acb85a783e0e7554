//! The pods of KServe's InferenceService.

use serde_json::{Value, json};

use super::part::{Part, Source, count, part};
use crate::yaml::Flaw;

const WORKER: &str = "/spec/predictor/workerSpec";
const COMPONENTS: [(&str, &str); 4] = [
    ("predictor", "/spec/predictor"),
    ("worker", WORKER),
    ("transformer", "/spec/transformer"),
    ("explainer", "/spec/explainer"),
];
const OF_PODS: [&str; 11] = [
    "affinity",
    "containers",
    "hostNetwork",
    "initContainers",
    "nodeName",
    "nodeSelector",
    "priorityClassName",
    "resourceClaims",
    "tolerations",
    "topologySpreadConstraints",
    "volumes",
];
/// The first is the default.
const GPU_RESOURCES: [&str; 2] = ["nvidia.com/gpu", "amd.com/gpu"];

pub(super) fn inference_service(object: &Value) -> Result<Vec<Part>, Flaw> {
    let mut templates = COMPONENTS.map(|(_, pointer)| template(object, pointer));
    let mut workers = 0;
    if let [Some(head), Some(worker), ..] = &mut templates {
        let size = |key| count(object, &format!("{WORKER}/{key}ParallelSize"));
        workers = spread(size("tensor")?.saturating_mul(size("pipeline")?), head, worker);
    }
    let mut parts = Vec::new();
    for ((name, pointer), template) in COMPONENTS.into_iter().zip(templates) {
        // One that scales to zero needs room for one pod as soon as it is called.
        let replicas = count(object, &format!("{pointer}/minReplicas"))?.max(1);
        let count = if pointer == WORKER { workers } else { replicas };
        parts.extend(template.map(|it| part(name, count, Source::Made(it))));
    }
    Ok(parts)
}

/// A component is a pod's spec, with its server as a field of its own, such as `model`.
fn template(object: &Value, pointer: &str) -> Option<Value> {
    let fields = object.pointer(pointer)?.as_object()?;
    let of_pods = fields.iter().filter(|(key, _)| OF_PODS.contains(&key.as_str()));
    let mut spec = Value::from_iter(of_pods.map(|(key, it)| (key.clone(), it.clone())));
    let mut containers = spec["containers"].as_array().cloned().unwrap_or_default();
    let mut servers = fields.iter().filter(|(key, _)| *key != "workerSpec");
    let resources = servers.find_map(|(_, it)| it.get("resources")).or(fields.get("resources"));
    if resources.is_some() || containers.is_empty() {
        containers.insert(0, json!({"resources": resources}));
    }
    containers
        .iter_mut()
        .filter_map(Value::as_object_mut)
        .for_each(|it| _ = it.entry("name").or_insert("kserve-container".into()));
    spec["containers"] = containers.into();
    let merged = |key: &str| {
        let maps = [object["metadata"].get(key), fields.get(key)].into_iter().flatten();
        Value::from_iter(maps.filter_map(Value::as_object).flat_map(Clone::clone))
    };
    let metadata = json!({"labels": merged("labels"), "annotations": merged("annotations")});
    Some(json!({"metadata": metadata, "spec": spec}))
}

/// The resource and count of the server's GPUs.
fn gpus(template: &Value) -> Option<(&'static str, usize)> {
    let resources = &template["spec"]["containers"][0]["resources"];
    GPU_RESOURCES.into_iter().find_map(|name| {
        let given = resources["requests"].get(name).or(resources["limits"].get(name))?;
        let count = given.as_str().map_or_else(|| given.to_string(), String::from).parse().ok()?;
        (count > 0).then_some((name, count))
    })
}

/// Fills in the GPUs that are not given, as KServe does, and returns how many workers make up `total`.
fn spread(total: usize, head: &mut Value, worker: &mut Value) -> usize {
    let (of_head, of_worker) = (gpus(head), gpus(worker));
    let (name, _) = of_head.or(of_worker).unwrap_or((GPU_RESOURCES[0], 1));
    let each = of_worker.map_or(1, |it| it.1);
    let workers = match of_head {
        Some((_, count)) if count >= total || of_worker.is_none() => total.saturating_sub(count),
        _ => total.div_ceil(each).saturating_sub(1),
    };
    for (template, count) in [(head, total - workers * each), (worker, each)] {
        let server = gpus(template).is_none().then(|| &mut template["spec"]["containers"][0]);
        // Whatever is no object is refused when the pod is read.
        let limits = ["resources", "limits", name].into_iter().fold(server, |it, key| {
            it.filter(|it| it.is_object() || it.is_null()).map(|it| &mut it[key])
        });
        limits.into_iter().for_each(|it| *it = count.into());
    }
    workers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_on_several_nodes_gets_the_product_of_its_parallel_sizes() {
        let resources = |count: usize| match count {
            0 => json!({}),
            _ => json!({"resources": {"limits": {"nvidia.com/gpu": count.to_string()}}}),
        };
        for (head, worker, expected) in [
            (0, 0, [(1, 1), (7, 1)]),
            (2, 0, [(1, 2), (6, 1)]),
            (0, 3, [(1, 2), (2, 3)]),
            (4, 4, [(1, 4), (1, 4)]),
            (8, 2, [(1, 8), (0, 2)]),
        ] {
            let worker = json!({"tensorParallelSize": 4, "pipelineParallelSize": 2, "containers": [resources(worker)]});
            let service =
                json!({"spec": {"predictor": {"model": resources(head), "workerSpec": worker}}});
            let sizes =
                inference_service(&service).ok().unwrap().into_iter().map(|it| match it.template {
                    Source::Made(template) => (it.count, gpus(&template).unwrap().1),
                    Source::At(pointer) => panic!("{pointer}"),
                });
            assert_eq!(sizes.collect::<Vec<_>>(), expected);
        }
    }
}
