//! Pods that ask by ResourceClaims.

use serde_json::{Value, json};

use crate::{cards, fleet, plan, pod, pods, shares};

fn template(class: &str, amounts: Value, selector: Option<&str>) -> String {
    let selectors = selector.map(|it| json!([{"cel": {"expression": it.replace("IT", "device.attributes['gpu.aliquot.dev']")}}]));
    let exactly = json!({"deviceClassName": format!("{class}.aliquot.dev"), "capacity": {"requests": amounts}, "selectors": selectors});
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "gpu"},
        "spec": {"spec": {"devices": {"requests": [{"name": "one", "exactly": exactly}]}}}})
    .to_string()
}

fn users(replicas: u32) -> String {
    let spec = json!({"containers": [{"name": "main", "resources": {"claims": [{"name": "own"}]}}],
        "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "gpu"}]});
    json!({"kind": "Deployment", "metadata": {"name": "oak"}, "spec": {"replicas": replicas, "template": {"spec": spec}}}).to_string()
}

#[test]
fn claims_share_cards_with_limits_wherever_their_template_stands() {
    let (nodes, by_limits) =
        (fleet(json!({"ash": cards(1, 24000)})), pod("", "nvidia.com/gpumem: 4000"));
    let placed = shares(
        "",
        &[
            &nodes,
            &by_limits,
            &users(3),
            &template("nvidia", json!({"memory": "8Gi", "compute": 30}), None),
        ],
    );
    assert_eq!(placed[..3], ["ash 0:4000:0", "ash 0:8192:30", "ash 0:8192:30"]);
    assert!(placed[3].contains("has 3616 MiB of memory free"), "{placed:?}");
}

#[test]
fn a_selector_picks_the_card_or_the_profile_that_is_cut() {
    let nodes = fleet(
        json!({"ash": cards(2, 24000), "box": [{"product": "NVIDIA A100-SXM4-40GB", "mode": "mig"}]}),
    );
    let placed =
        shares("", &[&nodes, &template("nvidia", json!({}), Some("IT.index == 1")), &users(2)]);
    assert_eq!(placed[0], "ash 1:24000:100");
    assert!(placed[1].contains("needs the whole of one card"), "{placed:?}");

    let cases = [
        (json!({}), Some("IT.profile == '3g.20gb'"), "3g.20gb"),
        (json!({"memory": "8Gi"}), None, "1g.10gb"),
        (json!({}), None, "1g.5gb"),
    ];
    for (amounts, selector, profile) in cases {
        let placed = pods("", &[&nodes, &template("mig", amounts, selector), &users(1)]);
        assert_eq!(placed[0]["containers"]["own/one"][0]["profile"], profile, "{placed:?}");
    }
}

#[test]
fn a_claim_that_cannot_be_planned_is_named() {
    let nodes = fleet(json!({"ash": cards(1, 24000)}));
    let misspelt =
        template("nvidia", json!({"memory": "1Gi"}), None).replace("capacity", "capacities");
    let cases = [
        (nodes.replace("ash", "box"), "the input has no ResourceClaimTemplate gpu"),
        (template("nic", json!({}), None), "nic.aliquot.dev is not one of Aliquot's"),
        (misspelt, "unknown field"),
        (template("nvidia", json!({"memory": "8000"}), None), "its memory counts bytes"),
        (template("nvidia", json!({"compute": 150}), None), "write at most 100"),
    ];
    for (document, note) in cases {
        let (_, _, remarks) = plan([nodes.clone(), document, users(1)].join("\n---\n"));
        assert!(remarks.contains(note), "{remarks}");
    }
    let unevaluable = template("nvidia", json!({}), Some("isSemver('1')"));
    let placed = shares("", &[&nodes, &unevaluable, &users(1)]);
    assert!(placed[0].contains("a selector calls isSemver"), "{placed:?}");
}
