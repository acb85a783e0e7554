//! The commands' JSON is a contract, and `docs/json.md` states it. Only add to that page.

use aliquot_cluster::defrag::Outcome;
use aliquot_cluster::view::{Amount, CardView, ContainerView, NodeView, PodView};
use aliquot_inspect::doctor::notes::Located;
use aliquot_inspect::doctor::{Diagnosis, Shares};
use aliquot_inspect::fleet::QuotaView;
use aliquot_inspect::overview::{Overview, Waiting};
use aliquot_inspect::stranded::Stranded;
use aliquot_model::{Check, Compute, DeviceId, Enforcer, Index, Mib, Mode, Use, Vendor};
use aliquot_plan::output::CardPlan;
use aliquot_plan::{Explanation, Refusal, Remedy};
use serde_json::{Value, json};

const PAGE: &str = include_str!("../../../docs/json.md");
const CARD: &str = "GPU-5d1c…";
const SENTENCE: &str = "…";

fn documented(command: &str) -> Option<Value> {
    let (_, rest) = PAGE.split_once(&format!("`aliquot {command} -o json`\n\n```json"))?;
    serde_json::from_str(rest.split_once("```")?.0).ok()
}

#[test]
fn top_has_the_documented_fields() {
    let amount = |memory, it| Amount { memory: Mib(memory), compute: Compute::from_percent(it) };
    let (booked, used) = (amount(8000, 30), Some(Use { memory: Mib(3500), percent: Some(20) }));
    let containers = vec![ContainerView {
        name: "main".into(),
        position: 0,
        idle: Some(0),
        memory_limit: None,
        instances: Vec::new(),
        booked,
        used,
        unenforced: None,
        held_by: vec![Enforcer::Kernel, Enforcer::Limiter],
    }];
    let pod = PodView {
        namespace: "ml".into(),
        name: "notebook".into(),
        uid: None,
        gpus: 0.333,
        booked,
        used,
        containers,
    };
    let card = CardView {
        uuid: DeviceId(CARD.into()),
        name: "0".into(),
        scale: Default::default(),
        cordon_reason: None,
        index: Index(0),
        vendor: Vendor::Nvidia,
        product: "NVIDIA A10".into(),
        profile: None,
        mode: Mode::Shared,
        slots: 10,
        mig: None,
        unoffered: None,
        fault: None,
        cordoned: false,
        memory: Mib(24000),
        foreign: Mib(0),
        booked,
        free: amount(16000, 70),
        used,
        pods: vec![pod],
    };
    let nodes = vec![NodeView { name: "ash".into(), closed: None, cards: vec![card] }];
    let waiting =
        vec![Waiting { namespace: "ml".into(), name: "trainer".into(), reason: SENTENCE.into() }];
    let stranded = vec![Stranded {
        node: "ash".into(),
        cards: 2,
        lacks: "cpu".into(),
        by_pods_without_gpus: true,
    }];
    assert_eq!(Some(json!(Overview { nodes, waiting, stranded })), documented("top"));
}

#[test]
fn explain_has_the_documented_fields() {
    let card = CardPlan {
        profile: None,
        start: None,
        uuid: DeviceId(CARD.into()),
        index: Some(Index(0)),
        memory: Mib(8000),
        compute: Compute::from_percent(30),
    };
    let explanation = Explanation {
        namespace: "ml".into(),
        name: "trainer".into(),
        waiting: true,
        gang: Some("train".into()),
        node: None,
        summary: SENTENCE.into(),
        asks: [("main".into(), SENTENCE.into())].into(),
        containers: [("main".into(), vec![card])].into(),
        unenforced: [("main".into(), SENTENCE.into())].into(),
        refusals: vec![Refusal { cause: SENTENCE.into(), nodes: vec!["ash".into()] }],
        remedies: vec![Remedy { change: SENTENCE.into(), node: "ash".into() }],
    };
    assert_eq!(Some(json!(explanation)), documented("explain"));
}

#[test]
fn doctor_has_the_documented_fields() {
    let finding = Check::Card.problem(SENTENCE, SENTENCE);
    let findings = vec![Located { finding, nodes: vec!["ash".into()] }];
    let shares =
        vec![Shares { held_by: vec![Enforcer::Limiter], containers: 3, nodes: vec!["ash".into()] }];
    let diagnosis = Diagnosis { findings, unchecked: vec![SENTENCE.into()], shares };
    assert_eq!(Some(json!(diagnosis)), documented("doctor"));
}

#[test]
fn top_quotas_and_defrag_have_the_documented_fields() {
    let (namespace, name, unit) = ("ml".into(), "gpus".into(), "memoryMiB".into());
    let (guaranteed, limit, used, borrowed) = (Some(48000), None, 72000, Some(24000));
    let quota = QuotaView {
        namespace,
        name,
        vendor: Vendor::Nvidia,
        unit,
        guaranteed,
        limit,
        used,
        borrowed,
    };
    assert_eq!(Some(json!({"quotas": [quota]})), documented("top quotas"));
    let outcome: Outcome = serde_json::from_value(documented("defrag").unwrap()).unwrap();
    assert_eq!(Some(json!(outcome)), documented("defrag"));
}
