use std::num::NonZeroU32;

use aliquot_model::fixtures::{cards, cut};
use aliquot_model::{ContainerAsk, Inventory, Minor, Role, Vendor};

use super::*;
use crate::dialect::Circumstances;

const HAMI: &str = "hami.io/vgpu-devices-allocated";
const VOLCANO: &str = "volcano.sh/vgpu-ids-new";
const SHARE: &str = "nvidia.com/gpu=1 nvidia.com/gpumem=3000";

/// The cards `0` and `1` have each other's minors, `2` is cut in two, and the last is AMD's.
fn node() -> Inventory {
    let mut node = cards(&[24000; 4]);
    (node.devices[0].minor, node.devices[1].minor) = (Minor(1), Minor(0));
    (node.devices[3].vendor, node.devices[3].id) = (Vendor::Amd, DeviceId("0000:1a:00.0".into()));
    cut(&mut node, 2, &[("1g.5gb", 5000), ("2g.10gb", 10000)]);
    node
}

/// Spells each container's `card:MiB:percent`. One whose limits start with `init` is an init
/// container, and with `waiting` one that has not run. `seen` are the checkpoint's cards for the last one.
fn held(containers: &[&str], record: (&str, &str), seen: Option<&str>) -> Option<String> {
    let memory_factors = [("volcano.sh/vgpu-memory".into(), NonZeroU32::new(10).unwrap())].into();
    let dialects =
        Dialects::new(&aliquot_model::config::Requests { memory_factors, ..Default::default() })
            .unwrap();
    let (mut gpu_containers, mut request) = (Vec::new(), Request::default());
    for (position, text) in containers.iter().enumerate().filter(|(_, text)| !text.is_empty()) {
        let limits = || text.split(' ').filter_map(|pair| pair.split_once('='));
        let (name, role) =
            (format!("c{position}"), if text.starts_with("init") { Role::Init } else { Role::App });
        let ask = dialects.read(limits(), Circumstances::default()).unwrap().ask;
        request.asks.extend(ask.map(|ask| ContainerAsk { container: name.clone(), role, ask }));
        gpu_containers.push(GpuContainer {
            name,
            role,
            position,
            resources: limits().map(|it| it.0.into()).collect(),
            has_run: !text.starts_with("waiting"),
        });
    }
    let ids = |text: &str| text.split_whitespace().map(|id| DeviceId(id.into())).collect();
    let checkpointed = seen.map(|text| [(format!("c{}", containers.len() - 1), ids(text))].into());
    let annotations = [(record.0.into(), record.1.into())].into();
    let adoption = Adoption::read(&dialects, String::new(), gpu_containers, request, &annotations);
    let assignment = adoption.assignment(checkpointed.as_ref(), node().devices.iter())?;
    let spell =
        |Grant { id, share }: &Grant| format!("{id}:{}:{}", share.memory.0, share.compute.0 / 10);
    let spell = |(name, grants): (&String, &Vec<_>)| {
        format!("{name}={}", grants.iter().map(spell).collect::<Vec<_>>().join("+"))
    };
    Some(assignment.containers.iter().map(spell).collect::<Vec<_>>().join(" "))
}

#[test]
fn every_version_of_hamis_record_gives_each_container_its_own_cards() {
    let pair = "nvidia.com/gpu=2 nvidia.com/gpumem=500 nvidia.com/gpucores=30";
    let (first, last) = ("0,NVIDIA,500,30:1,NVIDIA,500,30:", "1,NVIDIA,3000,0:");
    for gap in [";;", ";,,0,0:;", ";"] {
        let record = format!("{first}{gap}{last};");
        let expected = "c0=0:500:30+1:500:30 c2=1:3000:0";
        assert_eq!(held(&[pair, "", SHARE], (HAMI, &record), None).unwrap(), expected, "{gap}");
    }
    let with_init = ["init nvidia.com/gpu=1 nvidia.com/gpumem=100", SHARE];
    assert_eq!(held(&with_init, (HAMI, last), None).unwrap(), "c1=1:3000:0");
    let record = format!("0,NVIDIA,100,0:;{last};");
    assert_eq!(held(&with_init, (HAMI, &record), None).unwrap(), "c0=0:100:0 c1=1:3000:0");
}

#[test]
fn each_predecessors_record_is_read_in_its_own_units_and_numbers() {
    let cases = [
        ("nvidia.com/gpu=1", HAMI, "0,NVIDIA,4000,0:;", "0:4000:0"),
        (SHARE, HAMI, "2[1-0],NVIDIA,5000,0:;", "2.0:5000:100+2.1:10000:100"),
        (
            "amd.com/gpu=1 amd.com/gpumem=16384 amd.com/gpucores=25",
            "hami.io/amd-devices-allocated",
            "0000:1a:00.0,AMD Instinct MI300X VF,16384,76:;",
            "0000:1a:00.0:16384:25",
        ),
        ("volcano.sh/vgpu-number=1", VOLCANO, "1,NVIDIA,300,50:", "1:3000:50"),
        ("volcano.sh/gpu-memory=700", "volcano.sh/gpu-index", "0", "0:700:0"),
        ("volcano.sh/gpu-number=2", "volcano.sh/gpu-index", "0,1", "0:24000:100+1:24000:100"),
        (
            "tencent.com/vcuda-core=30 tencent.com/vcuda-memory=8",
            "tencent.com/predicate-gpu-idx-1",
            "0",
            "1:2048:30",
        ),
    ];
    for (limits, key, text, cards) in cases {
        let held = held(&["", limits], (key, text), Some(""));
        assert_eq!(held, Some(format!("c1={cards}")), "{limits}");
    }
}

#[test]
fn the_checkpoint_says_which_cards_and_no_record_can_shrink_a_share() {
    let cases = [
        ("a vendor's plugin", "nvidia.com/gpu=2", "", "0 1", "0:24000:100+1:24000:100"),
        ("time-sliced and renamed", "nvidia.com/gpu.shared=1", "", "1", "1:24000:100"),
        ("an instance", SHARE, "2[1-0],NVIDIA,5000,0:;", "2.0", "2.0:5000:100"),
        ("a record edited", SHARE, "0,NVIDIA,1,0:;", "1", "1:3000:0"),
        ("a record garbled", SHARE, "0,NVIDIA", "1", "1:3000:0"),
        ("a checkpoint that does not say", SHARE, "0,NVIDIA,3000,0:;", "", "0:3000:0"),
    ];
    for (case, limits, record, seen, cards) in cases {
        assert_eq!(
            held(&[limits], (HAMI, record), Some(seen)),
            Some(format!("c0={cards}")),
            "{case}"
        );
    }
}

#[test]
fn cards_that_cannot_be_told_never_count_as_free() {
    let records = [
        "",
        "0,NVIDIA",
        "0,NVIDIA,lots,0:;",
        "0,NVIDIA,-1,0:;",
        "GPU-unknown,NVIDIA,3000,0:;",
        "0,NVIDIA,3000,0:;1,NVIDIA,3000,0:;",
    ];
    for record in records {
        assert_eq!(held(&[SHARE], (HAMI, record), None), None, "{record}");
    }
    assert_eq!(held(&["nvidia.com/gpu=2"], (HAMI, "0,NVIDIA,24000,100:;"), None), None);
    assert_eq!(held(&["nvidia.com/gpu.shared=1"], ("", ""), Some("")), None);
    let garbled = ("volcano.sh/gpu-index", "first");
    assert_eq!(held(&["volcano.sh/gpu-memory=700"], garbled, Some("")), None);
}

#[test]
fn a_forged_record_books_no_more_than_the_pod_asked_for_and_holds() {
    const MINORS: &str = "tencent.com/predicate-gpu-idx-0";
    let cases = [
        ("amd.com/gpumem=200", "hami.io/amd-devices-allocated", "junk", ""),
        ("tencent.com/vcuda-memory=1", MINORS, "0,1", ""),
        ("nvidia.com/gpumem=24000", HAMI, "0,NVIDIA,24000,100:;", ""),
        ("volcano.sh/gpu-memory=1", "volcano.sh/gpu-index", "junk", ""),
        ("nvidia.com/gpu.shared=1", "", "", ""),
        ("nvidia.com/mig-7g.80gb=1", "", "", ""),
        ("waiting nvidia.com/gpu=1", HAMI, "junk", ""),
        (SHARE, HAMI, "0,NVIDIA,24000,100:1,NVIDIA,24000,100:;", "c0=0:3000:0"),
        ("nvidia.com/gpu=1", HAMI, "0,NVIDIA,999999,0:;", "c0=0:24000:0"),
        ("tencent.com/vcuda-core=10 tencent.com/vcuda-memory=1", MINORS, "0,1", "c0=1:256:10"),
    ];
    for (limits, key, text, cards) in cases {
        assert_eq!(held(&[limits], (key, text), None).as_deref(), Some(cards), "{limits}");
    }
}
