use std::collections::BTreeSet;

use aliquot_devices::scan::Gpu;
use aliquot_model::fixtures::{a100_slicing, cards, seeded};
use aliquot_model::hardware::faults::InstanceIds;
use aliquot_model::{DeviceId, Index, Mib, MigStrategy, Minor, Mode, Profile};
use proptest::prelude::*;

use aliquot_devices::amd::description as amd_says;
use aliquot_devices::nvidia::description as nvidia_says;

use super::set::repaired;
use super::*;

fn card(name: &str, memory: u64) -> nvidia_says::Card {
    nvidia_says::Card {
        id: DeviceId(String::new()),
        index: Index(0),
        minor: Minor(0),
        pci: None,
        pci_class: None,
        name: name.into(),
        memory: Mib(memory),
        compute_capability: Some((8, 0)),
        clique: Some("cluster.0".into()),
        mig_capable: true,
        instances: None,
    }
}

fn gfd(cards: Vec<nvidia_says::Card>, strategy: MigStrategy) -> Labels {
    let facts = nvidia_says::Facts {
        driver_version: Some("570.86.15".into()),
        cuda_version: Some(12080),
        machine: None,
        vgpu: nvidia_says::Vgpu::Present(Some(("570.1".into(), "r570".into()))),
        cards,
    };
    nvidia::labels(&facts, strategy, &nvidia::Sharing::default()).unwrap()
}

/// Every label that any part writes, for cards that all have this name.
fn everything(product: &str, is_mixed: bool) -> Labels {
    let profile = Profile::mig(2, 3, Mib(20096), 40 << 30).unwrap();
    let ids = InstanceIds { gpu: 1, compute: 0 };
    let instance = nvidia_says::Instance {
        id: DeviceId(String::new()),
        ids,
        profile,
        memory: Mib(20096),
        attributes: [1; 8],
    };
    let cut = nvidia_says::Card { instances: Some(vec![instance]), ..card(product, 40960) };
    let mut all = gfd(vec![cut.clone()], MigStrategy::Single);
    all.merge(gfd(vec![cut], MigStrategy::Mixed));
    all.set(nvidia::TIMESTAMP, 1);

    let radeon = |product: &str| amd_says::Card {
        device_id: Some("740f".into()),
        product: Some(product.into()),
        profile: Profile::amd("CPX", "NPS4"),
        family: Some(141),
        firmware: vec![amd_says::Firmware { block: "ME", version: 1, feature: 2 }],
        ..amd_says::Card::default()
    };
    let radeons = vec![radeon(product), radeon(if is_mixed { "other" } else { product })];
    let units = vec![amd_says::Unit { memory: Some(Mib(16368)), simds: 256, simds_per_cu: 4 }];
    all.merge(amd::labels(
        &amd_says::Facts { cards: radeons, units, ..amd_says::Facts::default() },
        &amd::KINDS,
    ));

    let mut inventory = cards(&[100]);
    inventory.devices[0].product = product.into();
    all.merge(neutral::labels(inventory.devices.iter()));
    let mut on_demand = Gpu::new(inventory.devices.remove(0), Vec::new());
    on_demand.device.cut_on_demand(Mode::Mig, a100_slicing());
    on_demand.mig = Some(Ok(Default::default()));
    all.merge(mig::slices(&[on_demand]));
    all
}

fn is_valid(text: &str) -> bool {
    let ends = [text.chars().next(), text.chars().last()];
    text.len() <= 63
        && text
            .bytes()
            .all(|it| matches!(it, b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.'))
        && ends.iter().flatten().all(char::is_ascii_alphanumeric)
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_product_gives_valid_labels_that_we_own_and_the_same_each_time(
        product in prop_oneof![any::<String>(), "[ -~]{0,120}", "[-_. ()/]{0,5}"],
        is_mixed in any::<bool>(),
    ) {
        let labels = everything(&product, is_mixed);
        prop_assert_eq!(&labels, &everything(&product, is_mixed));
        prop_assert_eq!(&labels.map["nvidia.com/gpu.count"], "1");
        for (key, value) in &labels.map {
            let name = key.split_once('/').unwrap().1;
            prop_assert!(!name.is_empty() && is_valid(name) && is_valid(value) && is_ours(key), "{}={}", key, value);
        }
    }
}

#[test]
fn the_repair_of_a_label_never_changes_and_is_reported() {
    let long = "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition-MIG-1g.24gb-me";
    assert_eq!(repaired(long), "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Editio-bb5f9421");
    assert_eq!(repaired("AMD_Instinct_MI250X_/_MI250"), "AMD_Instinct_MI250X_-_MI250");
    assert_eq!(repaired(&"x".repeat(63)), "x".repeat(63));
    assert!(everything("Acme Z9 (Rev B) OAM", false).notes.is_empty());
    assert!(everything("Acme/Z9", false).notes[0].contains("is written as"));
}

#[test]
fn on_a_mixed_node_no_label_of_ours_overstates_a_card() {
    let mut inventory = cards(&[32000, 32000, 16000, 16000, 8000]);
    for (device, product) in
        inventory.devices.iter_mut().zip(["Big", "Big", "Small", "Small", "Desktop"])
    {
        device.product = product.into();
    }
    inventory.devices[4].mode = Mode::Host;
    let expected = [
        "count.Big=2",
        "count.Small=2",
        "gpu.count=4",
        "gpu.memory=16000",
        "gpu.vendor=nvidia",
        "memory.Big=32000",
        "memory.Small=16000",
    ];
    assert_eq!(
        neutral::labels(inventory.devices.iter()).lines(),
        expected.map(|it| format!("aliquot.dev/{it}"))
    );
}

#[test]
fn gfd_describes_the_commonest_product_then_the_first_whatever_their_order() {
    for (names, described) in
        [(["B", "A", "B"], "B"), (["C", "A", "B"], "A"), (["B", "C", "A"], "A")]
    {
        let labels = gfd(names.map(|name| card(name, 1)).into(), MigStrategy::None);
        assert_eq!(labels.map["nvidia.com/gpu.product"], described);
    }
}

#[test]
fn a_card_with_mig_on_and_no_instance_costs_the_whole_card_nothing() {
    let empty = nvidia_says::Card { instances: Some(Vec::new()), ..card("A", 1) };
    let labels = gfd(vec![empty, card("A", 1)], MigStrategy::Mixed).map;
    assert_eq!([&labels["nvidia.com/gpu.count"], &labels["nvidia.com/gpu.replicas"]], ["2", "1"]);
}

#[test]
fn a_missing_fact_costs_only_its_own_label() {
    let unified = nvidia_says::Card { compute_capability: Some((99, 0)), ..card("NVIDIA GB10", 0) };
    let labels = gfd(vec![unified], MigStrategy::None).map;
    assert_eq!(labels.get("nvidia.com/gpu.memory"), None);
    assert_eq!(
        [&labels["nvidia.com/gpu.product"], &labels["nvidia.com/gpu.family"]],
        ["NVIDIA-GB10", "undefined"]
    );
}

#[test]
fn only_our_own_stale_labels_are_removed() {
    let theirs = [
        "amd.com/gpu",
        "amd.com/gpu.vramish",
        "nvidia.com/gpu.present",
        "nvidia.com/gpu.deploy.driver",
        "nvidia.com/mig.config",
        "aliquot.dev/pool",
    ];
    let stale = [
        "amd.com/gpu.vram.16G",
        "beta.amd.com/gpu.firmware.ME.fw.1",
        "nvidia.com/mig-1g.5gb.count",
        "aliquot.dev/count.Old",
    ];
    let present =
        theirs.iter().chain(&stale).map(|key| (key.to_string(), "1".to_owned())).collect();
    let none = Labels::default();
    assert_eq!(none.changes(&present, is_ours), stale.map(|key| (key.to_owned(), None)).into());
}

#[test]
fn the_reference_page_lists_exactly_the_labels_that_are_written() {
    let page = include_str!("../../../../docs/labels.md");
    let first_cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next());
    let documented: BTreeSet<_> = first_cells
        .flat_map(|cell| cell.split(", "))
        .map(|it| it.trim_matches('`').to_owned())
        .collect();

    let general = |key: &String| {
        let (prefix, name) = key.split_once('/').unwrap();
        let slice = name.strip_prefix("mig-3g.20gb.").or(name.strip_prefix("gpu."));
        match (prefix, slice.filter(|suffix| nvidia::SLICE_SUFFIXES.contains(suffix))) {
            ("nvidia.com", Some(suffix)) => format!("RESOURCE.{suffix}"),
            ("amd.com" | "beta.amd.com", _) => format!("-{}", name.split('.').nth(1).unwrap()),
            _ => key.replace("Z9", "PRODUCT"),
        }
    };
    assert_eq!(documented, everything("Z9", false).map.keys().map(general).collect());
}

#[test]
fn a_product_that_comes_in_two_sizes_is_labelled_with_the_smaller() {
    let labels = gfd(vec![card("A", 16000), card("A", 32000)], MigStrategy::None);
    assert_eq!(labels.map["nvidia.com/gpu.memory"], "16000");
}
