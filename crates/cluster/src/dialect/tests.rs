use std::num::NonZeroU32;

use aliquot_model::fixtures::{cards, cut};
use aliquot_model::{Ask, Compute, Memory, Mib, Vendor};

use super::set::{BadRequests, Dialects};
use super::table::Dialect;
use super::*;

const HAMI: &str = "nvidia.com/";
const AMD: &str = "amd.com/";
const VOLCANO: &str = "volcano.sh/";
const TKESTACK: &str = "tencent.com/vcuda-";

/// Reads limits written as `gpu=1 gpumem=3k` under one prefix.
fn read_with(
    dialects: &Dialects,
    circumstances: Circumstances,
    prefix: &str,
    written: &str,
) -> Result<Reading, Refusal> {
    let pairs = written.split(' ').filter_map(|pair| pair.split_once('='));
    let pairs: Vec<_> = pairs.map(|(name, text)| (format!("{prefix}{name}"), text)).collect();
    dialects.read(pairs.iter().map(|(name, text)| (name.as_str(), *text)), circumstances)
}

fn read(prefix: &str, written: &str) -> Result<Reading, Refusal> {
    read_with(&Dialects::default(), Circumstances::default(), prefix, written)
}

fn meaning(reading: Result<Reading, Refusal>) -> Option<(u32, Memory, u32)> {
    reading.unwrap().ask.map(|ask| (ask.count, ask.memory, ask.compute.0))
}

fn amount(mebibytes: u64) -> Memory {
    Memory::Amount(Mib(mebibytes))
}

#[test]
fn limits_mean_what_they_mean_to_their_peer() {
    let cases = [
        (HAMI, "", None),
        (HAMI, "gpu=0", None),
        (HAMI, "gpu=0 gpumem=3000", None),
        (HAMI, "gpumem=0", None),
        (HAMI, "priority=1", None),
        (HAMI, "gpu=2", Some((2, Memory::ALL, 1000))),
        (HAMI, "gpu=1 gpumem=0", Some((1, Memory::ALL, 1000))),
        (HAMI, "gpu=2 gpumem=3k gpucores=30", Some((2, amount(3000), 300))),
        (HAMI, "gpu=1 gpumem=4Ki", Some((1, amount(4096), 0))),
        (HAMI, "gpumem=3000", Some((1, amount(3000), 0))),
        (HAMI, "gpucores=30", Some((1, Memory::ALL, 300))),
        (HAMI, "gpu=1 gpumem-percentage=20", Some((1, Memory::Percent(20), 0))),
        (HAMI, "gpu=1 gpumem-percentage=100", Some((1, Memory::ALL, 1000))),
        (HAMI, "gpu=1 gpumem-percentage=0", Some((1, Memory::ALL, 1000))),
        (HAMI, "gpu=1 gpumem=500 gpumem-percentage=100", Some((1, amount(500), 0))),
        (HAMI, "gpu=1 gpumem=500 gpucores=100", Some((1, amount(500), 1000))),
        (HAMI, "gpu=1 gpumem=500 gpucores=300", Some((1, amount(500), 1000))),
        (AMD, "gpumem=4000", None),
        (AMD, "gpu=1 gpumem=16Ki", Some((1, amount(16384), 1000))),
        (AMD, "gpu=1 gpumem=100 gpucores=25", Some((1, amount(100), 250))),
        (VOLCANO, "vgpu-cores=50", None),
        (VOLCANO, "vgpu-number=2", Some((2, Memory::ALL, 1000))),
        (VOLCANO, "vgpu-memory=3k vgpu-cores=50", Some((1, amount(3000), 500))),
        (VOLCANO, "vgpu-memory=500 vgpu-memory-percentage=7", Some((1, Memory::Percent(7), 0))),
        (VOLCANO, "vgpu-memory=500 vgpu-memory-percentage=0", Some((1, amount(500), 0))),
        (VOLCANO, "vgpu-number=1 vgpu-memory-percentage=0", Some((1, Memory::ALL, 1000))),
        (VOLCANO, "gpu-memory=2048", Some((1, amount(2048), 0))),
        (VOLCANO, "gpu-number=2", Some((2, Memory::ALL, 1000))),
        (TKESTACK, "memory=16", None),
        (TKESTACK, "core=0 memory=16", None),
        (TKESTACK, "core=1 memory=1", Some((1, amount(256), 10))),
        (TKESTACK, "core=99 memory=16", Some((1, amount(4096), 990))),
        (TKESTACK, "core=100 memory=16", Some((1, Memory::ALL, 1000))),
        (TKESTACK, "core=1k", Some((10, Memory::ALL, 1000))),
    ];
    for (prefix, written, expected) in cases {
        assert_eq!(meaning(read(prefix, written)), expected, "{prefix} {written}");
    }
}

#[test]
fn a_profile_is_asked_for_whole_and_alone() {
    let ask = read(HAMI, "mig-3g.20gb=2 mig-1g.5gb=0").unwrap().ask.unwrap();
    assert_eq!(ask, Ask::whole(Vendor::Nvidia, ask.profile, 2));
    assert_eq!(ask.profile.unwrap().to_string(), "3g.20gb");
    for written in ["mig-3g.20gb=1 gpumem=100", "mig-3g.20gb=1 mig-1g.5gb=1"] {
        assert!(matches!(read(HAMI, written).unwrap_err().cause, Cause::TwoDialects { .. }));
    }
}

#[test]
fn only_a_missing_count_is_filled_in() {
    let cases = [
        (HAMI, "gpumem-percentage=5", Some("nvidia.com/gpu")),
        (HAMI, "gpu=1 gpumem=5", None),
        (HAMI, "gpu=0 gpumem=5", None),
        (VOLCANO, "vgpu-memory=5", Some("volcano.sh/vgpu-number")),
        (VOLCANO, "gpu-memory=5", Some("volcano.sh/gpu-number")),
    ];
    for (prefix, written, count) in cases {
        let reading = read(prefix, written).unwrap();
        assert_eq!(reading.missing_count.as_deref(), count, "{written}");
        if let Some(count) = count {
            let completed = read("", &format!("{prefix}{written} {count}=1")).unwrap();
            assert_eq!(completed.ask, reading.ask, "{written}");
        }
    }
}

#[test]
fn a_refusal_names_the_resource_and_what_to_write() {
    let cases = [
        (HAMI, "gpumem=16Gi", "gpumem: 16Gi", "write 16384"),
        (HAMI, "gpumem=512Mi", "gpumem: 512Mi", "write 512"),
        (HAMI, "gpumem=16G", "gpumem: 16G", "write 15259"),
        (HAMI, "gpumem=0.1Gi", "gpumem: 0.1Gi", "write 103"),
        (HAMI, "gpumem=1.5", "gpumem: 1.5", "a whole number"),
        (HAMI, "gpumem-percentage=101", "gpumem-percentage: 101", "1 to 100"),
        (HAMI, "gpumem-percentage=276", "gpumem-percentage: 276", "1 to 100"),
        (HAMI, "gpu=500m", "gpu: 500m", "with nvidia.com/gpumem"),
        (AMD, "gpu=1 gpumem=4Gi", "gpumem: 4Gi", "write 4096"),
        (AMD, "gpu=1 gpucores=0", "gpucores: 0", "1 to 100"),
        (VOLCANO, "vgpu-memory=4Gi", "vgpu-memory: 4Gi", "write 4096"),
        (VOLCANO, "gpu-memory=1Gi", "gpu-memory: 1Gi", "write 1024"),
        (VOLCANO, "vgpu-memory-percentage=101", "vgpu-memory-percentage: 101", "1 to 100"),
        (VOLCANO, "vgpu-number=1 vgpu-cores=101", "vgpu-cores: 101", "1 to 100"),
        (VOLCANO, "vgpu-number=1 gpu-memory=500", "gpu-memory:", "one container for each"),
        (TKESTACK, "core=30 memory=4Gi", "memory: 4Gi", "blocks of 256 MiB; write 16"),
        (TKESTACK, "core=150 memory=4", "core: 150", "a multiple of 100"),
        (TKESTACK, "core=286 memory=4", "core: 286", "a multiple of 100"),
        (TKESTACK, "core=30", "core:", "add tencent.com/vcuda-memory, in blocks of 256 MiB"),
        ("", "nvidia.com/gpu=1 amd.com/gpu=1", "amd.com/gpu:", "one container for each"),
    ];
    for (prefix, written, start, end) in cases {
        let message = read(prefix, written).unwrap_err().to_string();
        let start = format!("{prefix}{start}");
        assert!(message.starts_with(&start) && message.ends_with(end), "{written}: {message}");
    }
}

#[test]
fn what_is_valid_but_surely_a_mistake_gets_a_warning() {
    assert!(read(HAMI, "gpu=1 gpumem=100 gpucores=100").unwrap().warnings.is_empty());
    let cases = [
        (HAMI, "gpu=0 gpumem=500", "it gets no GPU"),
        (HAMI, "gpumem=500 gpumem-percentage=1", "nvidia.com/gpumem-percentage is ignored"),
        (HAMI, "gpucores=101", "cut to 100"),
        (HAMI, "gpumem=16", "asks for 16 MiB"),
        (AMD, "gpumem=4000", "needs amd.com/gpu to be above 0"),
        (VOLCANO, "vgpu-memory=500 vgpu-memory-percentage=1", "volcano.sh/vgpu-memory is ignored"),
        (VOLCANO, "vgpu-cores=50", "it gets no GPU"),
        (TKESTACK, "core=30 memory=4096", "asks for 1048576 MiB"),
    ];
    for (prefix, written, warning) in cases {
        let warnings = read(prefix, written).unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(warning)), "{warnings:?}");
    }
}

#[test]
fn each_dialect_keeps_its_habit_of_bursting() {
    let limit = |percent| Circumstances {
        ceiling: Some(Compute::from_percent(percent)),
        ..Circumstances::default()
    };
    let forced = Circumstances { utilization_policy: Some("FORCE"), ..Circumstances::default() };
    let cases = [
        (HAMI, "gpucores=40", Circumstances::default(), None),
        (HAMI, "gpucores=40", limit(60), None),
        (HAMI, "gpucores=40", forced, Some(400)),
        (HAMI, "gpumem=500", forced, None),
        (TKESTACK, "core=25 memory=1", Circumstances::default(), Some(250)),
        (TKESTACK, "core=25 memory=1", limit(60), Some(600)),
        (TKESTACK, "core=25 memory=1", limit(10), Some(250)),
        (TKESTACK, "core=25 memory=1", limit(100), None),
    ];
    for (prefix, written, circumstances, ceiling) in cases {
        let ask = read_with(&Dialects::default(), circumstances, prefix, written).unwrap().ask;
        assert_eq!(ask.unwrap().ceiling, ceiling.map(Compute), "{written} {circumstances:?}");
    }
}

#[test]
fn a_privileged_container_may_have_whole_cards_and_no_share() {
    let privileged = Circumstances { is_privileged: true, ..Circumstances::default() };
    let cause = |prefix, written| {
        read_with(&Dialects::default(), privileged, prefix, written).err().map(|it| it.cause)
    };
    assert_eq!(
        [cause(HAMI, ""), cause(HAMI, "gpu=8"), cause(TKESTACK, "core=200")],
        [const { None }; 3]
    );
    for written in ["gpumem=500", "gpucores=50", "gpumem=500 gpucores=100"] {
        assert_eq!(cause(HAMI, written), Some(Cause::Privileged), "{written}");
    }
}

fn requests(renames: &[(&str, &str)], factors: &[(&str, u32)]) -> aliquot_model::config::Requests {
    aliquot_model::config::Requests {
        rename: renames.iter().map(|(from, to)| ((*from).into(), (*to).into())).collect(),
        memory_factors: (factors.iter())
            .map(|(name, factor)| ((*name).into(), NonZeroU32::new(*factor).unwrap()))
            .collect(),
        ..Default::default()
    }
}

#[test]
fn names_and_factors_are_the_operators() {
    let renames = [("nvidia.com/gpu", "x.io/gpu"), ("nvidia.com/gpumem", "x.io/mem")];
    let requests = requests(&renames, &[("nvidia.com/gpumem", 1024)]);
    let dialects =
        Dialects::new(&aliquot_model::config::Requests { volcano: false, ..requests }).unwrap();
    let read = |written| read_with(&dialects, Circumstances::default(), "", written);
    assert_eq!(meaning(read("x.io/mem=16 nvidia.com/gpucores=5")), Some((1, amount(16384), 50)));
    assert_eq!(read("x.io/mem=16").unwrap().missing_count.unwrap(), "x.io/gpu");
    assert!(read("x.io/mem=16Gi").unwrap_err().to_string().ends_with("write 16"));
    assert_eq!(meaning(read("nvidia.com/gpu=1 volcano.sh/vgpu-number=1")), None);
    assert_eq!(dialects.meter("x.io/mem").unwrap().1, 1024);
}

#[test]
fn a_custom_that_cannot_work_is_refused() {
    let error = |renames, factors| Dialects::new(&requests(renames, factors)).unwrap_err();
    assert!(matches!(error(&[("nvidia.com/mem", "x.io/a")], &[]), BadRequests::Unknown(_)));
    assert!(matches!(error(&[("nvidia.com/gpu", "gpu")], &[]), BadRequests::Malformed(_)));
    assert!(matches!(error(&[("nvidia.com/gpu", "amd.com/gpu")], &[]), BadRequests::Twice(_)));
    assert!(matches!(error(&[], &[("nvidia.com/gpu", 2)]), BadRequests::NotMemory(_)));
}

#[test]
fn a_device_is_counted_under_every_name_that_can_get_it() {
    let mut inventory = cards(&[40]);
    cut(&mut inventory, 0, &[("3g.20gb", 20)]);
    let counted = Dialects::default().counted(&inventory.devices[1]);
    let counted: Vec<_> = counted.iter().map(|it| (it.resource.as_str(), it.units)).collect();
    let expected = [
        ("nvidia.com/mig-3g.20gb", None),
        ("nvidia.com/gpu", None),
        ("volcano.sh/vgpu-number", None),
        ("volcano.sh/gpu-number", None),
        ("tencent.com/vcuda-core", Some(100)),
    ];
    assert_eq!(counted, expected);
}

#[test]
fn the_reference_page_lists_exactly_the_resources_and_every_card_list() {
    let page = include_str!("../../../../docs/requests.md");
    let (resources, annotations) = page.split_once("## Annotations").unwrap();
    let first_cells = |part: &'static str| {
        let cells = part.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next());
        cells.flat_map(|cell| cell.split(", ")).map(|it| it.trim_matches('`')).collect::<Vec<_>>()
    };
    let dialects = Dialects::default();
    let read: Vec<_> = dialects.0.iter().flat_map(Dialect::resources).collect();
    assert_eq!(first_cells(resources), read);

    let annotations = first_cells(annotations.split_once("\n## ").unwrap().0);
    for key in aliquot_model::request::selection::LISTS.iter().flat_map(|(keys, ..)| keys) {
        assert!(annotations.contains(key), "{key}");
    }
    for key in annotations {
        let mut warnings = Vec::new();
        let constraints = aliquot_model::Constraints::read([(key, "?")].into_iter(), &mut warnings);
        assert!(constraints.is_err() || !warnings.is_empty(), "nothing reads {key}");
    }
}

#[test]
fn an_amount_that_books_the_whole_card_by_itself_gets_a_warning() {
    let told = |prefix, written| read(prefix, written).unwrap().warnings.concat();
    assert!(told(HAMI, "gpucores=30").ends_with("add nvidia.com/gpumem, in MiB"));
    assert!(told(VOLCANO, "vgpu-number=1 vgpu-cores=30").contains("add volcano.sh/vgpu-memory"));
    assert!(told(AMD, "gpu=1 gpumem=4000").ends_with("add amd.com/gpucores, in percent"));
    assert_eq!(told(HAMI, "gpucores=30 gpumem-percentage=100"), "");
    assert_eq!(told(AMD, "gpu=1 gpumem=4000 gpucores=100"), "");
}

#[test]
fn the_administrators_defaults_fill_in_what_a_pod_leaves_out() {
    let dialects = Dialects::new(&aliquot_model::config::Requests {
        default_memory: Mib(4000),
        default_cores: 20,
        ..Default::default()
    });
    let cases = [
        (HAMI, "gpu=1", false, (1, amount(4000), 200)),
        (HAMI, "gpu=1 gpumem=500 gpucores=0", false, (1, amount(500), 0)),
        (HAMI, "gpu=2 gpumem-percentage=100", false, (2, Memory::ALL, 1000)),
        (HAMI, "gpu=1", true, (1, Memory::ALL, 1000)),
        (AMD, "gpu=1", false, (1, Memory::ALL, 1000)),
    ];
    for (prefix, written, is_privileged, meant) in cases {
        let circumstances = Circumstances { is_privileged, ..Circumstances::default() };
        let reading = read_with(dialects.as_ref().unwrap(), circumstances, prefix, written);
        assert_eq!(meaning(reading), Some(meant), "{written}");
    }
}
