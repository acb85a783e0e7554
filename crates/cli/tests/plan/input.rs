//! What `plan` reads, and how it reports.

use serde_json::{Value, json};

use crate::{outcomes, plan};

const FLEET: &str = "\
apiVersion: aliquot.dev/v1
kind: Fleet
nodes:
  - name: ash
    cpu: 4
    gpus:
      - {product: NVIDIA A10, memory: 24000Mi, uuid: GPU-a}
";

const POD: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: main
      resources:
        limits:
          nvidia.com/gpumem: 3k
          nvidia.com/gpucores: 30
";

fn pod_with(name: &str, spec: &str, limits: &str) -> String {
    format!(
        "{{kind: Pod, metadata: {{name: {name}}}, spec: {{{spec} containers: [{{name: main, resources: {{limits: {{{limits}}}}}}}]}}}}"
    )
}

#[test]
fn the_json_is_the_documented_contract() {
    let card = json!({"uuid": "GPU-a", "index": 0, "memoryMiB": 3000, "computePercent": 30});
    let pod = json!({"namespace": "default", "name": "web", "node": "ash", "containers": {"main": [card]}});
    let totals = json!({"products": [{"product": "NVIDIA A10", "gpus": 1.0, "booked": 0.3, "idle": 0.0}],
        "namespaces": [{"namespace": "default", "pods": 1, "placed": 1, "booked": 0.3}]});
    let expected = json!({"pods": [pod], "totals": totals, "skipped": []});
    assert_eq!(plan(format!("{POD}---\n{FLEET}")), (0, expected, String::new()));
}

#[test]
fn a_file_as_editors_and_shells_save_it_gives_the_same_plan() {
    let clean = format!("{FLEET}---\n{POD}");
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace("  name: web", "  name: first\n  name: web").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        format!("---\n# empty\n---\n{clean}---\n").into_bytes(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        utf16,
    ];
    for variant in variants {
        assert_eq!(plan(&variant), plan(&clean), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_broken_file_gets_its_name_line_and_cause() {
    let cases = [
        ("    cpu: 4", "    cpus: 4", 5, "unknown field `cpus`"),
        ("    cpu: 4", "    cpu: four", 5, "not a quantity"),
        ("24000Mi", "24000", 7, "give a unit"),
        ("24000Mi", "24GB", 7, "not a quantity"),
        ("uuid: GPU-a", "uuid: GPU-a, count: 2", 7, "names one card"),
        ("uuid: GPU-a", "count: 9999", 7, "at most 512 cards"),
        ("    cpu: 4", "    count: 99999999", 4, "at most 50000 nodes"),
        ("    cpu: 4", "  - name: ash", 5, "two nodes are named"),
        ("kind: Pod", "kinds: Pod", 9, "no `kind`"),
        ("  name: web", "  name: 7", 12, "put it in quotes"),
        ("  name: web", "\tname: web", 12, "tab"),
        ("    - name: main", "    - image: main", 15, "needs a name"),
        ("gpumem: 3k", "gpumem: 16GB", 18, "not a quantity"),
        ("gpucores: 30", "gpumem: 16GB", 19, "not a quantity"),
        ("    cpu: 4", "    price: -1", 5, "a price is from"),
        ("gpucores: 30", "gpucores: [30]", 19, "invalid type"),
    ];
    for (good, bad, line, cause) in cases {
        let (status, json, message) = plan(format!("{FLEET}---\n{POD}").replace(good, bad));
        assert_eq!((status, json), (1, Value::Null), "{bad}");
        assert!(
            message.starts_with(&format!("aliquot: in.yaml:{line}: ")) && message.contains(cause),
            "{bad}: {message}"
        );
    }
}

#[test]
fn a_pod_that_is_refused_or_has_no_room_gets_a_reason_and_the_rest_go_on() {
    let pods = [
        pod_with("bytes", "", "nvidia.com/gpumem: 16Gi"),
        pod_with("large", "", "nvidia.com/gpumem: 24001"),
        pod_with("hungry", "", "nvidia.com/gpumem: 1, cpu: 4001m"),
        pod_with("picky", "nodeSelector: {pool: b},", "nvidia.com/gpumem: 1"),
        pod_with("foreign", "", "example.com/fpga: 1"),
        pod_with("lost", "nodeName: elm,", "nvidia.com/gpumem: 1"),
        pod_with("plain", "", "cpu: 0.5"),
    ];
    let lines = outcomes(&[FLEET, &pods.join("\n---\n")]);
    let ends = [
        "write 16384",
        "of memory free, of 24000 MiB",
        "insufficient cpu",
        "selector or affinity",
        "example.com/fpga",
        "no node \"elm\"",
        "plain ash",
    ];
    assert_eq!(lines.len(), ends.len());
    lines.iter().zip(ends).for_each(|(line, end)| assert!(line.ends_with(end), "{line}"));
}

#[test]
fn each_workload_kind_makes_the_pods_that_run_at_once() {
    let template = "template: {spec: {containers: [{name: main}]}}";
    let workload = |version, kind, spec: &str| {
        format!("{{apiVersion: {version}, kind: {kind}, metadata: {{name: w}}, spec: {{{spec}}}}}")
    };
    let cases = [
        (workload("apps/v1", "Deployment", template), 1),
        (workload("apps/v1", "StatefulSet", &format!("replicas: 3, {template}")), 3),
        (workload("apps/v1", "ReplicaSet", &format!("replicas: 0, {template}")), 0),
        (workload("apps/v1", "DaemonSet", template), 2),
        (workload("batch/v1", "Job", &format!("parallelism: 5, completions: 4, {template}")), 4),
        (
            workload(
                "batch/v1",
                "CronJob",
                &format!("jobTemplate: {{spec: {{parallelism: 2, {template}}}}}"),
            ),
            2,
        ),
        (workload("example.com/v1", "Job", "template: 1"), 0),
    ];
    for (manifest, count) in cases {
        assert_eq!(
            outcomes(&[&FLEET.replace("cpu: 4", "count: 2"), &manifest]).len(),
            count,
            "{manifest}"
        );
    }
}

#[test]
fn taints_and_node_affinity_decide_as_they_do_for_kube_scheduler() {
    let nodes = "{kind: List, items: [\
        {kind: Node, metadata: {name: ash, labels: {size: '8'}}, spec: {taints: [{key: gpu, effect: NoSchedule}]}},\
        {kind: Node, metadata: {name: birch, labels: {size: '9'}}, spec: {unschedulable: true}},\
        {kind: Node, metadata: {name: cedar, labels: {size: '2'}}}]}";
    let large = "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: \
        [{matchExpressions: [{key: size, operator: Gt, values: ['4']}]}]}}},";
    let tolerant = format!("{large} tolerations: [{{key: gpu, operator: Exists}}],");
    let lines = outcomes(&[
        nodes,
        &pod_with("any", "", ""),
        &pod_with("tolerant", &tolerant, ""),
        &pod_with("large", large, ""),
    ]);
    assert_eq!(lines[..2], ["any cedar", "tolerant ash"]);
    assert!(
        lines[2].contains("ash: node has the taint gpu")
            && lines[2].contains("cedar: node does not match"),
        "{lines:?}"
    );
}

#[test]
fn a_misspelt_field_is_pointed_out() {
    let (_, _, remarks) = plan(format!("{FLEET}---\n{}", POD.replace("limits:", "limit:")));
    assert!(remarks.contains("containers.0.resources.limit"), "{remarks}");
}

#[test]
fn thousands_of_documents_fit_in_one_file() {
    let fleet = FLEET.replace("cpu: 4", "count: 1000").replace(", uuid: GPU-a", "");
    let lines = outcomes(&[&fleet, &[POD; 3001].join("---\n")]);
    assert_eq!(lines.iter().filter(|line| line.contains("compute free")).count(), 1);
}

#[test]
fn what_runs_in_a_dump_of_a_cluster_is_booked_first_and_once() {
    let template = "template: {spec: {containers: [{name: main}]}}";
    let pods = "{kind: PodList, items: [{metadata: {name: db-5f-x, labels: {pod-template-hash: 5f}, \
        ownerReferences: [{kind: ReplicaSet, name: db-5f, uid: '2'}]}, status: {phase: Running}, \
        spec: {nodeName: ash, containers: [{name: main, resources: {requests: {cpu: 3}}}]}}]}";
    let deployment =
        format!("{{kind: Deployment, metadata: {{name: db, uid: '1'}}, spec: {{{template}}}}}");
    let done = "status: {conditions: [{type: Complete, status: 'True'}]}";
    let job = format!("{{kind: Job, metadata: {{name: old}}, spec: {{{template}}}, {done}}}");
    let lines = outcomes(&[FLEET, &pod_with("new", "", "cpu: 2"), &deployment, &job, pods]);
    assert_eq!(lines, ["new ash: node has insufficient cpu", "db-5f-x ash"]);
}

#[test]
fn a_fleets_node_has_the_agents_labels_and_any_resources_and_taints() {
    let more =
        "    resources: {rdma/ib: 1}\n    taints: [{key: gpu, effect: NoSchedule}]\n    cpu: 4";
    let selects =
        |label: &str| format!("tolerations: [{{operator: Exists}}], nodeSelector: {{{label}}},");
    let pods = [
        pod_with(
            "a",
            &selects("nvidia.com/gpu.product: NVIDIA-A10, nvidia.com/gpu.count: '1'"),
            "rdma/ib: 1",
        ),
        pod_with("b", &selects("aliquot.dev/gpu.memory: '24000'"), "rdma/ib: 1"),
        pod_with("c", "", "cpu: 1"),
    ];
    let found = outcomes(&[&FLEET.replace("    cpu: 4", more), &pods.join("\n---\n")]);
    assert_eq!(found[..2], ["a ash", "b ash: node has insufficient rdma/ib"]);
    assert!(found[2].contains("the taint gpu"), "{found:?}");
}

#[test]
fn a_node_of_another_stack_is_not_said_to_have_no_gpu() {
    let node =
        "{kind: Node, metadata: {name: ash}, status: {allocatable: {cpu: 4, nvidia.com/gpu: 10}}}";
    let found = outcomes(&[node, POD]);
    assert!(found[0].contains("no Aliquot inventory") && found[0].contains("Fleet"), "{found:?}");
}
