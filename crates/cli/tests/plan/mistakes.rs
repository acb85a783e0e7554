//! What would cost a GPU in silence, and what a tenant could forge.

use super::*;

fn ash() -> String {
    fleet(json!({"ash": cards(2, 24000)}))
}

#[test]
fn each_mistake_gets_a_note_with_what_to_write() {
    let template =
        "template: {spec: {containers: [{name: main, resources: {limits: {nvidia.com/gpu: 1}}}]}}";
    let cases = [
        (pod("nvidia.com/gpumem: '2000'", "nvidia.com/gpu: 1"), "resources.limits"),
        (pod("gpu-fraction: '0.5'", ""), "write nvidia.com/gpumem-percentage"),
        (pod("", "nvidia.com/gpu: 1, nvidia.com/gpu-memory: 2000"), "write nvidia.com/gpumem"),
        (pod("", "nvidia.com/gpucores: 20"), "add nvidia.com/gpumem"),
        (pod("", "amd.com/gpu: 1, amd.com/gpumem: 2000"), "add amd.com/gpucores"),
        (
            format!("{{kind: Deployment, metadata: {{name: web, annotations: {{nvidia.com/use-gputype: A10}}}}, spec: {{{template}}}}}"),
            "spec.template.metadata.annotations",
        ),
        ("{kind: ResourceQuota, metadata: {name: cap}, spec: {hard: {limits.nvidia.com/gpus: 1}}}".into(), "write limits.nvidia.com/gpu"),
    ];
    for (document, advice) in cases {
        let (_, _, remarks) = plan([ash(), document].join("\n---\n"));
        assert!(remarks.lines().count() == 1 && remarks.contains(advice), "{advice}: {remarks}");
    }
}

#[test]
fn a_quota_of_no_gpus_keeps_out_every_dialect() {
    for key in ["requests.nvidia.com/gpu", "limits.nvidia.com/gpu", "nvidia.com/gpumem"] {
        let quota = format!(
            "{{kind: ResourceQuota, metadata: {{name: cap}}, spec: {{hard: {{{key}: 0}}}}}}"
        );
        for limits in
            ["nvidia.com/gpu: 1", "volcano.sh/vgpu-number: 1", "tencent.com/vcuda-core: 100"]
        {
            let outcome = outcomes(&[&ash(), &quota, &pod("", limits)]).concat();
            assert!(outcome.contains("allows no NVIDIA GPU"), "{key}, {limits}: {outcome}");
        }
    }
}

#[test]
fn a_pod_with_no_gpu_books_none_by_a_peers_record() {
    let forgeries = [
        ("hami.io/amd-devices-allocated: junk", "amd.com/gpumem: 200"),
        ("tencent.com/predicate-gpu-idx-0: '0,1'", "tencent.com/vcuda-memory: 1"),
    ];
    for (record, limits) in forgeries {
        let forger = pod(record, limits)
            .replace("spec: {", "status: {phase: Running}, spec: {nodeName: ash, ");
        assert_eq!(outcomes(&[&ash(), &forger, &pod("", "nvidia.com/gpu: 2")])[1], "yew ash");
    }
}

#[test]
fn the_administrators_defaults_apply_to_a_bare_count() {
    let placed = shares(
        "--default-memory 4000 --default-cores 25",
        &[&ash(), &pod("", "nvidia.com/gpu: 1")],
    );
    assert_eq!(placed, ["ash 0:4000:25"]);
}

#[test]
fn a_fleet_with_too_many_cards_is_refused_before_it_is_built() {
    let nodes = json!([{"name": "ash", "count": 50_000, "gpus": cards(512, 24000)}]);
    let (status, _, remarks) =
        plan(json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": nodes}).to_string());
    assert!(status == 1 && remarks.contains("at most 1000000 cards"), "{remarks}");
}
