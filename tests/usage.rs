//! `aliquot usage` on a real Prometheus, whose series the agent's own code has made.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::Read;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use aliquot_agent::node_pods::{NodePods, live};
use aliquot_agent::publish::meter::Meter;
use aliquot_agent::publish::metrics;
use aliquot_model::fixtures::cards;
use aliquot_model::{CardUse, DeviceId, Inventory, LiveUsage, Mib, Record, Uid, Use};
use serde_json::{Value, from_value, json};
use xtask::shell::{Run, say};
use xtask::{tested_binary, tools};

const CARD_MIB: u64 = 81920;
const KEPT: [&str; 3] = ["aliquot_pod_", "aliquot_card_memory_bytes", "aliquot_container_"];

/// One pod, alone on a node.
struct Tenant {
    namespace: String,
    name: String,
    booked_mib: u64,
    /// By second. It has its share from the first to the last.
    uses: BTreeMap<u64, Use>,
}

/// Appends what its agent would have served at each of its seconds for which `scraped` gives an address.
fn play(
    tenant: &Tenant,
    scraped: impl Fn(u64) -> Option<&'static str>,
    kept: &[&str],
    series: &mut BTreeMap<String, String>,
) {
    let Tenant { namespace, name, booked_mib, uses } = tenant;
    let mut inventory = cards(&[CARD_MIB]);
    inventory.devices[0].product = "NVIDIA H100".into();
    let node = from_value(
        json!({"metadata": {"name": name, "annotations": {Inventory::NAME: inventory.encode()}}}),
    )
    .unwrap();
    let record = json!({"version": 1, "containers": {"main": [{"id": "0", "memoryMiB": booked_mib, "computeThousandths": 0}]}});
    let pod = json!({"metadata": {"namespace": namespace, "name": name, "uid": name, "labels": {"team": format!("={namespace},\"x\"")},
            "annotations": {"aliquot.dev/assignment": record.to_string()}},
        "spec": {"nodeName": name, "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}});
    let (pods, mut meter) = (
        NodePods { pods: live([Arc::new(from_value(pod).unwrap())]), ..NodePods::default() },
        Meter::default(),
    );
    for (second, used) in uses {
        let card = CardUse {
            pods: [(Uid(name.as_str().into()), [("main".into(), *used)].into())].into(),
            ..CardUse::default()
        };
        let view = pods.view(
            &node,
            &LiveUsage { cards: [(DeviceId("0".into()), card)].into(), ..LiveUsage::default() },
        );
        meter.advance(*second as f64, &view, &pods.pods);
        let Some(address) = scraped(*second) else { continue };
        for line in metrics::text(&view, &meter, false)
            .lines()
            .filter(|it| kept.iter().any(|start| it.starts_with(start)))
        {
            let (name, rest) = line.split_once('{').unwrap();
            let hours = series.entry(format!("{:06}", second / 7200)).or_default();
            writeln!(hours, "{name}{{instance=\"{address}\",{rest} {second}").unwrap();
        }
    }
}

struct Prometheus {
    process: Child,
    url: String,
    _directory: tempfile::TempDir,
}

impl Prometheus {
    /// promtool reads a whole file for every two hours in it, so each has its own.
    fn with(series: BTreeMap<String, String>) -> Self {
        let (directory, programs) = (tempfile::tempdir().unwrap(), tools::prometheus().unwrap());
        let [file, data, config] = ["series", "data", "config"].map(|it| directory.path().join(it));
        for text in series.into_values() {
            fs::write(&file, text + "# EOF\n").unwrap();
            let mut promtool = Command::new(programs.join("promtool"));
            promtool
                .args(["tsdb", "create-blocks-from", "openmetrics"])
                .args([&file, &data])
                .read()
                .unwrap();
        }
        fs::write(&config, "{}").unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut server = Command::new(programs.join("prometheus"));
        server.arg("--config.file").arg(config).arg("--storage.tsdb.path").arg(data);
        let process = server
            .arg(format!("--web.listen-address={address}"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (it, began) = (
            Self { process, url: format!("http://{address}"), _directory: directory },
            Instant::now(),
        );
        while Command::new(programs.join("promtool"))
            .args(["query", "instant", &it.url, "up"])
            .read()
            .is_err()
        {
            assert!(began.elapsed() < Duration::from_secs(60), "Prometheus does not start");
            thread::sleep(Duration::from_millis(50));
        }
        it
    }

    fn usage(&self, (since, until): (u64, u64), words: &str) -> anyhow::Result<String> {
        let time = |it: u64| {
            k8s_openapi::jiff::Timestamp::from_second(it.try_into().unwrap()).unwrap().to_string()
        };
        let mut command = Command::new(tested_binary());
        command.args([
            "usage",
            "--prometheus",
            &self.url,
            "--since",
            &time(since),
            "--until",
            &time(until),
        ]);
        command.args(words.split_whitespace()).read()
    }

    fn json(&self, period: (u64, u64), words: &str) -> Value {
        serde_json::from_str(&self.usage(period, &format!("-o json {words}")).unwrap()).unwrap()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn hours_costs_and_advice_are_right_across_a_new_agent_and_a_gap() {
    const START: u64 = 1_700_006_400;
    let hour = |count: u64| START + 3600 * count;
    let tenant =
        |namespace: &str, name: &str, booked_mib, hours: std::ops::Range<u64>, percent| Tenant {
            namespace: namespace.into(),
            name: name.into(),
            booked_mib,
            uses: (hour(hours.start)..=hour(hours.end))
                .step_by(60)
                .map(|it| (it, Use { memory: Mib(8192), percent: Some(percent) }))
                .collect(),
        };
    let mut series = BTreeMap::new();
    let replaced = |second| {
        Some(if second < hour(2) { "old" } else { "new" })
            .filter(|_| !(hour(2)..hour(3)).contains(&second))
    };
    play(&tenant("ml", "oak", 40960, 0..5, 25), replaced, &KEPT, &mut series);
    play(&tenant("web", "elm", 20480, 2..4, 0), |_| Some("one"), &KEPT, &mut series);
    let (prometheus, period) = (Prometheus::with(series), (hour(1) - 1, hour(5)));

    let report = prometheus.json(period, "--price h100=2");
    let row = |key, booked: f64, used: f64| json!({"keys": [key], "bookedGpuHours": booked, "usedGpuHours": used, "cost": 2.0 * booked});
    assert_eq!(report["rows"], json!([row("ml", 2.0, 1.0), row("web", 0.5, 0.2)]));
    assert_eq!(report["gaps"].as_array().unwrap().len(), 1, "{report}");
    assert_eq!(report["gaps"][0]["nodes"], json!(["oak"]));
    assert_eq!(
        prometheus.usage(period, "-n web -o csv --by label:team,workload,product").unwrap(),
        "label:team,workload,product,gpu_hours_booked,gpu_hours_used\n\"'=web,\"\"x\"\"\",web/Pod/elm,NVIDIA H100,0.5000,0.2000\n"
    );
    let advice = prometheus.json(period, "--recommend");
    assert_eq!(
        advice["recommendations"][0]["recommended"],
        json!({"memoryMiB": 9216, "computePercent": 0})
    );
    assert!(
        (advice["freedGpus"].as_f64().unwrap() - (0.3875 + 0.1375 / 2.0)).abs() < 0.002,
        "{advice}"
    );
    for end in [hour(20) + 50, hour(20) + 281, hour(30) + 7] {
        let nothing = prometheus.usage((hour(20), end), "").unwrap_err().to_string();
        assert!(nothing.contains("no metrics of Aliquot's"), "{nothing}");
    }
}

/// By container and second.
fn trace(name: &str) -> Option<BTreeMap<String, BTreeMap<u64, f64>>> {
    let file = fs::File::open(
        xtask::project().join(format!("../shared/traces/genai/pod_gpu_{name}_anon.tar.gz")),
    )
    .ok()?;
    let (mut archive, mut text) =
        (tar::Archive::new(flate2::read::GzDecoder::new(file)), String::new());
    archive.entries().unwrap().next().unwrap().unwrap().read_to_string(&mut text).unwrap();
    let (mut lines, mut all) = (text.lines(), BTreeMap::<_, BTreeMap<_, _>>::new());
    let header: Vec<_> = lines.next()?.split(',').collect();
    for line in lines {
        let field =
            |name| line.split(',').nth(header.iter().position(|it| *it == name).unwrap()).unwrap();
        let second = field("timestamp_anon").trim_end_matches(".0").parse().unwrap();
        all.entry(field("container_ip").to_owned())
            .or_default()
            .insert(second, field("value").parse().unwrap());
    }
    Some(all)
}

#[test]
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the trace's figures are small"
)]
fn a_production_trace_comes_to_what_its_files_add_up_to() {
    let Some((memories, duties)) = trace("memory_used_bytes").zip(trace("duty_cycle")) else {
        return say("SKIPPED: a test on the genai trace, as ../shared is not beside this checkout");
    };
    let (mut series, mut sums, card) =
        (BTreeMap::new(), BTreeMap::<_, [f64; 2]>::new(), (CARD_MIB << 20) as f64);
    for (name, bytes) in &memories {
        let (peak, namespace) = (
            bytes.values().copied().fold(1.0, f64::max),
            format!("team-{}", name.as_bytes()[0] % 4),
        );
        let duty =
            |second: &u64| duties.get(name).and_then(|it| it.get(second)).copied().unwrap_or(0.0);
        let sum = sums.entry(namespace.clone()).or_default();
        for (before, (second, bytes)) in bytes.keys().zip(bytes.iter().skip(1)) {
            let hours = (second - before) as f64 / 3600.0;
            *sum = [
                sum[0] + hours * peak / card,
                sum[1] + hours * (bytes / card).max(duty(second) / 100.0),
            ];
        }
        let mib = |bytes: f64| (bytes / f64::from(1 << 20)).ceil() as u64;
        let uses = bytes.iter().map(|(at, it)| {
            (*at, Use { memory: Mib(mib(*it)), percent: Some(duty(at).round() as u32) })
        });
        let tenant =
            Tenant { namespace, name: name.clone(), booked_mib: mib(peak), uses: uses.collect() };
        play(
            &tenant,
            |_| Some("one"),
            &["aliquot_pod_booked", "aliquot_pod_used", KEPT[1]],
            &mut series,
        );
    }
    let seconds: BTreeSet<_> = memories.values().flat_map(BTreeMap::keys).collect();
    let report =
        Prometheus::with(series).json((**seconds.first().unwrap(), **seconds.last().unwrap()), "");
    assert_eq!(report["rows"].as_array().unwrap().len(), sums.len());
    for row in report["rows"].as_array().unwrap() {
        let (found, direct) = (
            ["bookedGpuHours", "usedGpuHours"].map(|it| row[it].as_f64().unwrap()),
            sums[row["keys"][0].as_str().unwrap()],
        );
        say(format_args!(
            "{}: {found:.2?} GPU-hours, and {direct:.2?} by the files",
            row["keys"][0]
        ));
        assert!((0..2).all(|at| (found[at] / direct[at] - 1.0).abs() < 0.01));
    }
}
