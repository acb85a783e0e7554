//! Cards that are cut on demand.

use serde_json::json;

use crate::{fleet, plan, pod, pods};

#[test]
fn a_grant_names_its_card_its_profile_and_its_start_in_each_dialect() {
    let cards = json!([{"product": "NVIDIA A10", "memory": "24000Mi"}, {"product": "NVIDIA A100-SXM4-40GB", "mode": "mig"}]);
    let all = [
        fleet(json!({"ash": cards})),
        pod("nvidia.com/vgpu-mode: mig", "nvidia.com/gpu: 1, nvidia.com/gpumem: 20480"),
        pod(
            "volcano.sh/vgpu-mode: mig",
            "volcano.sh/vgpu-number: 1, volcano.sh/vgpu-memory: 3000, volcano.sh/vgpu-cores: 20",
        ),
        pod("", "nvidia.com/mig-1g.5gb: 2"),
    ];
    let placed = pods("", &all.each_ref().map(String::as_str));
    let grants = placed.iter().flat_map(|pod| pod["containers"]["main"].as_array().unwrap());
    let grants: Vec<_> =
        grants.map(|it| json!([it["index"], it["profile"], it["start"]])).collect();
    assert_eq!(
        json!(grants),
        json!([[1, "3g.20gb", 4], [1, "2g.10gb", 0], [1, "1g.5gb", 2], [1, "1g.5gb", 3]])
    );
}

#[test]
fn a_card_that_cannot_be_cut_so_is_refused_with_what_to_write() {
    for (product, mode, remedy) in
        [("A100", "mig", "NVIDIA A100-SXM4-40GB"), ("NVIDIA A30", "auto", "write mig or shared")]
    {
        let (status, _, remarks) =
            plan(fleet(json!({"ash": [{"product": product, "memory": "24Gi", "mode": mode}]})));
        assert!(status != 0 && remarks.contains(remedy), "{remarks}");
    }
}
