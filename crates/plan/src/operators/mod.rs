//! The pods that operators make of their own kinds.

mod kserve;
mod part;

use aliquot_cluster::gang::{Membership, Size};
use serde_json::{Value, json};

pub use self::part::{Part, Source};
use self::part::{count, part};
use crate::workload::count_at;
use crate::yaml::Flaw;

/// Each item of a list, with its pointer.
fn items<'a>(object: &'a Value, pointer: &str) -> Vec<(String, &'a Value)> {
    let list = object.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    list.enumerate().map(|(at, item)| (format!("{pointer}/{at}"), item)).collect()
}

/// `None` for a kind that is not known, and for an object that leaves its pods' specs to another.
/// `runtime` is that of a TrainJob.
pub fn parts(
    (group, kind): (&str, &str),
    object: &Value,
    runtime: Option<&Value>,
) -> Result<Option<Vec<Part>>, Flaw> {
    let has = |pointer| object.pointer(pointer).is_some_and(Value::is_object);
    Ok(Some(match (group, kind) {
        ("batch.volcano.sh", "Job") => volcano_job(object)?,
        ("ray.io", "RayCluster") => ray(object, "/spec")?,
        ("ray.io", "RayJob") if has("/spec/rayClusterSpec") => ray(object, "/spec/rayClusterSpec")?,
        ("ray.io", "RayService") => ray(object, "/spec/rayClusterConfig")?,
        ("kubeflow.org", _) if kind.ends_with("Job") => replica_specs(object)?,
        ("trainer.kubeflow.org", "TrainJob") => return train_job(object, runtime),
        ("jobset.x-k8s.io", "JobSet") => job_set(object)?,
        ("leaderworkerset.x-k8s.io", "LeaderWorkerSet") => leader_worker_set(object)?,
        ("serving.kserve.io", "InferenceService") => kserve::inference_service(object)?,
        _ => return Ok(None),
    }))
}

pub fn is_suspended(object: &Value) -> bool {
    object["spec"]["suspend"] == true || object["spec"]["runPolicy"]["suspend"] == true
}

/// How many pods the spec of a Job runs at once.
pub fn job_size(object: &Value, spec: &str) -> Result<usize, Flaw> {
    let most = count_at(object, &format!("{spec}/completions"))?.unwrap_or(usize::MAX);
    Ok(count(object, &format!("{spec}/parallelism"))?.min(most))
}

fn volcano_job(object: &Value) -> Result<Vec<Part>, Flaw> {
    if !object["spec"]["tasks"].is_array() {
        return Err(Flaw::new("spec/tasks", "a Volcano Job needs a list of tasks"));
    }
    let mut parts = Vec::new();
    for (at, (pointer, task)) in items(object, "/spec/tasks").into_iter().enumerate() {
        let name = task["name"].as_str().map_or(format!("default{at}"), String::from);
        let count = count_at(object, &format!("{pointer}/replicas"))?.unwrap_or(0);
        parts.push(part(&name, count, Source::At(format!("{pointer}/template"))));
    }
    let all = parts.iter().fold(0, |sum: usize, it| sum.saturating_add(it.count));
    let size = Size::Given(count_at(object, "/spec/minAvailable")?.unwrap_or(all));
    let gang =
        object["metadata"]["name"].as_str().map(|it| Membership { name: it.to_owned(), size });
    Ok(parts.into_iter().map(|it| Part { gang: gang.clone(), ..it }).collect())
}

fn ray(object: &Value, spec: &str) -> Result<Vec<Part>, Flaw> {
    let mut parts = vec![part("head", 1, Source::At(format!("{spec}/headGroupSpec/template")))];
    for (pointer, group) in items(object, &format!("{spec}/workerGroupSpecs")) {
        let number = |key| count_at(object, &format!("{pointer}/{key}"));
        let replicas = number("replicas")?.max(number("minReplicas")?).unwrap_or(0);
        let replicas = replicas.min(number("maxReplicas")?.unwrap_or(usize::MAX));
        let hosts = if group["suspend"] == true { 0 } else { number("numOfHosts")?.unwrap_or(1) };
        let (name, template) =
            (group["groupName"].as_str().unwrap_or("worker"), format!("{pointer}/template"));
        parts.push(part(name, replicas.saturating_mul(hosts), Source::At(template)));
    }
    Ok(parts)
}

/// Kubeflow's PyTorchJob, TFJob, MPIJob and the like differ only in the name of this key.
fn replica_specs(object: &Value) -> Result<Vec<Part>, Flaw> {
    let mut keys = object["spec"].as_object().into_iter().flatten();
    let found = keys
        .find(|(key, _)| key.ends_with("ReplicaSpecs"))
        .and_then(|(key, it)| Some((key, it.as_object()?)));
    let (key, roles) = found.ok_or_else(|| {
        Flaw::new("spec", "it needs its replica specs, such as pytorchReplicaSpecs")
    })?;
    let role = |name: &String| {
        let count = count(object, &format!("/spec/{key}/{name}/replicas"))?;
        Ok(part(name, count, Source::At(format!("/spec/{key}/{name}/template"))))
    };
    roles.keys().map(role).collect()
}

/// Its trainer's pods, which are the runtime's job `node` with the TrainJob's own resources.
fn train_job(object: &Value, runtime: Option<&Value>) -> Result<Option<Vec<Part>>, Flaw> {
    let (runtime, resources) =
        (runtime.unwrap_or(&Value::Null), object.pointer("/spec/trainer/resourcesPerNode"));
    let jobs = items(runtime, "/spec/template/spec/replicatedJobs");
    let job = jobs.iter().find(|(_, it)| it["name"] == "node");
    let mut template = match job.and_then(|(_, it)| it.pointer("/template/spec/template")) {
        Some(template) => template.clone(),
        None if resources.is_some() => json!({"spec": {"containers": [{"name": "node"}]}}),
        None => return Ok(None),
    };
    let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
    let trainer = containers.into_iter().flatten().find(|it| it["name"] == "node");
    trainer.zip(resources).into_iter().for_each(|(trainer, it)| trainer["resources"] = it.clone());
    let usual = count(runtime, "/spec/mlPolicy/numNodes").unwrap_or(1);
    let count = count_at(object, "/spec/trainer/numNodes")?.unwrap_or(usual);
    Ok(Some(vec![part("node", count, Source::Made(template))]))
}

fn job_set(object: &Value) -> Result<Vec<Part>, Flaw> {
    let job = |(pointer, job): (String, &Value)| {
        let size = job_size(object, &format!("{pointer}/template/spec"))?;
        let count = count(object, &format!("{pointer}/replicas"))?.saturating_mul(size);
        let template = Source::At(format!("{pointer}/template/spec/template"));
        Ok(part(job["name"].as_str().unwrap_or("job"), count, template))
    };
    items(object, "/spec/replicatedJobs").into_iter().map(job).collect()
}

fn leader_worker_set(object: &Value) -> Result<Vec<Part>, Flaw> {
    let at = |key| format!("/spec/leaderWorkerTemplate/{key}");
    let (groups, size) = (count(object, "/spec/replicas")?, count(object, &at("size"))?);
    let leader =
        Some(at("leaderTemplate")).filter(|it| object.pointer(it).is_some_and(Value::is_object));
    Ok(vec![
        part("leader", groups, Source::At(leader.unwrap_or(at("workerTemplate")))),
        part(
            "worker",
            groups.saturating_mul(size.saturating_sub(1)),
            Source::At(at("workerTemplate")),
        ),
    ])
}
