//! Mutates good inputs at random, and feeds them to each parser that we wrote. None may panic, and
//! what one accepts must survive the code that uses it. `FUZZ_ROUNDS` makes a run longer.
#![cfg(test)]

use std::{env, fs, panic};

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::view::NodeView;
use aliquot_model::hardware::faults::FaultLog;
use aliquot_model::{LiveUsage, Profile, Quantity, Record, Settings, Weights};
use aliquot_plan::{Input, plan};
use aliquot_replay::trace::{self, Trace};
use aliquot_usage::Limits;
use fastrand::Rng;
use serde_json::{Value, json};

const NUMBERS: [&str; 12] = [
    "0",
    "-1",
    "1",
    "101",
    "0.5",
    "1e40",
    "1e-40",
    "255",
    "65536",
    "4294967295",
    "9223372036854775807",
    "18446744073709551615",
];
const TOKENS: [&str; 16] = [
    "", ",", ";", ":", "=", "|", "\"", "\n", "\r\n", "\u{feff}", "é", "\0", "[", "{", "Gi", "null",
];

fn mutate(seed: &str, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = seed.as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let span = at..bytes.len().min(at + rng.usize(..12));
        let digit = (at..bytes.len()).find(|at| bytes[*at].is_ascii_digit()).unwrap_or(at);
        let digits =
            digit..digit + bytes[digit..].iter().take_while(|it| it.is_ascii_digit()).count();
        // Most changes keep the syntax, so that they reach the arithmetic behind it.
        let (span, new) = match rng.u8(..8) {
            0 => (span, rng.choice(TOKENS).unwrap().into()),
            1 => (at..at, bytes[span].to_vec()),
            2 => (at..at, vec![rng.u8(..)]),
            _ => (digits, rng.choice(NUMBERS).unwrap().into()),
        };
        bytes.splice(span, new);
    }
    bytes
}

/// `read` says whether it accepted the input. A fuzzer that sees only one verdict tests little.
fn fuzz(seeds: &[&str], read: impl Fn(&[u8]) -> bool + panic::RefUnwindSafe) {
    let rounds = env::var("FUZZ_ROUNDS").map_or(3000, |it| it.parse().unwrap());
    let (mut rng, mut accepted) = (Rng::with_seed(7), 0);
    for _ in 0..rounds {
        let input = mutate(rng.choice(seeds).unwrap(), &mut rng);
        let verdict = panic::catch_unwind(|| read(&input));
        accepted += usize::from(
            verdict.unwrap_or_else(|_| panic!("for:\n{}", String::from_utf8_lossy(&input))),
        );
    }
    assert!((rounds / 50..rounds).contains(&accepted), "{accepted} of {rounds} were accepted");
}

fn file(path: &str) -> String {
    fs::read_to_string(xtask::project().join(path)).unwrap()
}

fn sample(name: &str) -> String {
    file(&format!("crates/model/tests/samples/{name}-v1.json"))
}

#[test]
fn manifests() {
    let recipes = fs::read_dir(xtask::project().join("examples/recipes")).unwrap();
    let mut recipes: Vec<_> =
        recipes.map(|it| it.unwrap().path()).filter(|it| !it.ends_with("fleet.yaml")).collect();
    recipes.sort();
    let fleet = file("examples/recipes/fleet.yaml");
    let seeds: Vec<_> = recipes
        .iter()
        .map(|it| format!("{fleet}---\n{}", fs::read_to_string(it).unwrap()))
        .collect();
    fuzz(&seeds.iter().map(String::as_str).collect::<Vec<_>>(), |bytes| {
        let mut input = Input::new(Dialects::default());
        // A fleet or a Deployment that large is only slow.
        let is_huge =
            String::from_utf8_lossy(bytes).lines().any(|it| it.contains("replicas: 65536"));
        input
            .read("in", bytes)
            .map(|()| is_huge || plan(input, &aliquot_model::Config::default()).pods.is_empty())
            .is_ok()
    });
}

#[test]
fn traces() {
    let nodes = "sn,cpu_milli,memory_mib,gpu,model\nash,8000,9000,2,A10\nelm,8000,9000,8,T4\n";
    let pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\na,100,100,1,300,A10|T4\nb,100,100,2,1000,\nc,10,10,0,0,\n";
    fuzz(&[&format!("{nodes}#{pods}")], |bytes| {
        let (nodes, pods) = bytes.split_at(bytes.iter().position(|it| *it == b'#').unwrap_or(0));
        let Ok(nodes) = trace::nodes(nodes) else { return false };
        let Ok(pods) = trace::pods(pods.get(1..).unwrap_or_default(), &nodes) else { return false };
        let trace = Trace::new(nodes, pods);
        for policy in aliquot_replay::Policy::ALL {
            let contender = aliquot_replay::Contender {
                policy,
                gpus_only: bytes.len() % 2 == 0,
                defrags: false,
            };
            aliquot_replay::arrivals(&trace, contender, drop);
        }
        true
    });
}

#[test]
fn the_annotations_of_a_node_and_its_pod() {
    let card = "GPU-5d1c0b3e-6a52-4c0e-9f43-0d6f1f6f2a10";
    let records = [
        ("aliquot.dev/assignment", sample("assignment")),
        ("hami.io/vgpu-devices-allocated", format!("{card},NVIDIA,3000,30:{card},NVIDIA,100,0:;")),
        ("volcano.sh/vgpu-ids-new", format!("{card},NVIDIA,3000,30:")),
        ("tencent.com/predicate-gpu-idx-0", "0,1".into()),
        ("nvidia.com/use-gpuindexes", "0, 1,2".into()),
    ];
    let seeds = records.map(|(key, record)| {
        format!("{key}#{record}#{}#{}", sample("inventory"), sample("report"))
    });
    fuzz(&seeds.each_ref().map(String::as_str), |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let [key, record, inventory, report] = text.split('#').collect::<Vec<_>>()[..] else {
            return false;
        };
        let node = json!({"metadata": {"name": "ash", "annotations": {"aliquot.dev/inventory": inventory, "aliquot.dev/agent": report}}});
        let limits = json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3000"});
        let pod = json!({"metadata": {"annotations": {key: record}}, "status": {"phase": "Running"},
            "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": limits}}]}});
        let (node, pod) =
            (serde_json::from_value(node).unwrap(), serde_json::from_value(pod).unwrap());
        NodeView::new(&Dialects::default(), &node, [&pod], &[]).closed.is_none()
    });
}

#[test]
fn small_formats() {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    fuzz(&["4Gi", "1.5e3", "+100m", "12Ei"], |it| {
        text(it)
            .parse::<Quantity>()
            .map(|it| (it.mebibytes(), it.whole(), it.bytes_in_units(256)))
            .is_ok()
    });
    fuzz(&["slot=1,core=2,memory=3"], |it| text(it).parse::<Weights>().is_ok());
    fuzz(&["3g.20gb", "1c.3g.20gb", "1g.10gb+me", "cpx_nps4"], |it| {
        serde_json::from_value::<Profile>(Value::from(text(it))).is_ok()
    });
    fuzz(&[&file("crates/usage/tests/samples/limits-v1")], |it| text(it).parse::<Limits>().is_ok());
    fuzz(&[&sample("faults")], |it| {
        FaultLog::decode(&text(it)).map(|mut log| log.advance(Vec::new(), &[], 9)).is_ok()
    });
    fuzz(&[&sample("status")], |it| LiveUsage::decode(&text(it)).is_ok());
    let settings = "cards: [{indexes: [0], slots: 4, memoryOvercommit: 1.5, reserveMiB: 100}, {memoryMiB: 9000}]\nignoredXids: [13]";
    let inventory = aliquot_model::Inventory::decode(&sample("inventory")).unwrap();
    fuzz(&[settings], |it| {
        let apply = |settings: Settings| {
            settings.apply(
                &mut inventory.clone().devices.iter_mut().collect::<Vec<_>>(),
                aliquot_model::Mib(1),
            )
        };
        serde_saphyr::from_slice(it).map(apply).is_ok()
    });
}
