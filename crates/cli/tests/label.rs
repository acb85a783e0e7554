//! `aliquot label`, against the two programs that it stands in for.
#![cfg(test)]

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

use aliquot_labeller::labels::amd;
use aliquot_model::{Mib, Profile};
use aliquot_sim::{Machine, Nodes};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Host(TempDir);

impl Host {
    fn new(machine: &Machine) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        machine.write(host.0.path(), Nodes::Plain).unwrap();
        host
    }

    fn from_file(machine: &Path) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        aliquot_sim::write_root(machine, host.0.path(), Nodes::Plain).unwrap();
        host
    }

    /// The binary under another program's name. Relative paths are in the host's root.
    fn command(&self, program: &str, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
        command.arg0(program).env_clear().args(flags.split_whitespace()).current_dir(&self.0);
        aliquot_sim::attach(&mut command, self.0.path()).unwrap();
        command
    }

    fn gfd(&self, flags: &str) -> Command {
        self.command("/usr/bin/gpu-feature-discovery", flags)
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(file), content).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap_or_default()
    }
}

/// The exit status, standard output and standard error.
fn run(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

fn value<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    labels.lines().find_map(|line| line.split_once('/')?.1.strip_prefix(name)?.strip_prefix('='))
}

fn t4s() -> Machine {
    Machine::default().with_nvidia("Tesla T4", 15360, &[0, 1])
}

#[test]
fn every_reference_run_of_gfd_gives_its_labels() {
    let data = aliquot_sim::fixture("nvidia");
    let files = fs::read_dir(&data).unwrap().map(|entry| entry.unwrap().path());
    let mut runs = 0;
    for file in files.filter(|file| file.extension().is_some_and(|it| it == "json")) {
        let host = Host::from_file(&file);
        for case in Machine::from_file(&file).unwrap().rest["runs"].as_array().unwrap() {
            host.write("config", case["config"].to_string());
            let mut command = host.gfd(
                "--oneshot --no-timestamp --use-node-feature-api=false -o out --config-file config",
            );
            let (status, _, log) = run(
                command.args(case["args"].as_array().unwrap().iter().filter_map(Value::as_str))
            );
            assert_eq!(Value::from(status), case["exit"], "{case}: {log}");
            runs += 1;
            // Where the peer picks one of two products at random, the first is the commoner.
            let Some(name) = case["labels"][0].as_str() else { continue };
            let (written, expected) =
                (host.read("out"), fs::read_to_string(data.join(name)).unwrap());
            let written: Vec<_> =
                written.lines().filter(|line| !line.starts_with("aliquot.dev/")).collect();
            assert_eq!(written.len(), expected.lines().count(), "{name}");
            for (ours, theirs) in written.into_iter().zip(expected.lines()) {
                let is_too_long = theirs.split_once('=').unwrap().1.len() > 63;
                let is_repaired = is_too_long
                    && theirs.starts_with(&ours[..ours.len() - 9])
                    && log.contains(ours);
                assert!(
                    ours == theirs && !is_too_long || is_repaired,
                    "{name}: {ours} for {theirs}"
                );
            }
        }
    }
    assert!(runs > 0);
}

#[test]
fn every_captured_amd_machine_gives_its_labels() {
    let Some(data) = aliquot_sim::amd_captures() else { return };
    for name in ["vega10-1gpu", "mi210-8gpu", "mi308x-8gpu-cpx", "mixed-mi210-vega10"] {
        let kinds = amd::KINDS.iter().filter(|kind| **kind != "firmware" || name == "vega10-1gpu");
        let flags: String = kinds.map(|kind| format!(" -{kind}")).collect();
        let host = Host::from_file(&data.join(format!("{name}.tar.gz")));
        let expected = fs::read_to_string(data.join(format!("{name}.labels"))).unwrap();
        assert_eq!(
            run(&mut host.command("aliquot", &format!("label amd --dry-run {flags}"))),
            (0, expected, String::new())
        );
    }
}

#[test]
fn every_listed_mig_profile_gets_its_official_name() {
    let table = aliquot_sim::fixture("mig-profiles.csv");
    let table = fs::read_to_string(table).unwrap();
    for row in table.lines().skip(1) {
        let cells: Vec<_> = row.split(',').collect();
        let number = |at: usize| cells[at].parse::<u32>().unwrap();
        let profile =
            Profile::mig(number(7), number(3), Mib(number(4).into()), u64::from(number(1)) << 20);
        assert_eq!(profile.unwrap().to_string(), cells[2].replace('+', "."), "{row}");
    }
    assert!(table.lines().count() > 72);
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let host = Host::new(&t4s());
    host.write("config", "\u{feff}version: v1\r\nlater: key\r\nflags: {migStrategy: single, gfd: {noTimestamp: true}}\r\n");
    let strategy = |flags: &str, variables: &[(&str, &str)]| {
        let (_, labels, log) = run(host
            .gfd(flags)
            .arg("--dry-run")
            .env("CONFIG_FILE", "config")
            .envs(variables.iter().copied()));
        assert_eq!(
            (value(&labels, "gpu.count"), value(&labels, "gfd.timestamp")),
            (Some("2"), None),
            "{log}"
        );
        value(&labels, "mig.strategy").map(String::from)
    };
    assert_eq!(strategy("", &[("MIG_STRATEGY", "")]).unwrap(), "single");
    assert_eq!(
        strategy("", &[("MIG_STRATEGY", "single"), ("GFD_MIG_STRATEGY", "mixed")]).unwrap(),
        "mixed"
    );
    assert_eq!(strategy("-mig-strategy none", &[("MIG_STRATEGY", "mixed")]), None);
}

#[test]
fn a_bad_setting_is_named() {
    let host = Host::new(&t4s());
    let cases = [
        ("--mig-strategy=both", "", 1, "write none, single or mixed"),
        ("--sleep-interval=60", "", 1, "write 60s"),
        ("--oneshot=yes", "", 2, "write true or false"),
        ("--no-such-flag", "", 2, "--no-such-flag"),
        ("", "version: v2", 1, "config: its version is \"v2\""),
        ("", "flags:\n\tmigStrategy: none", 1, "line 2"),
        ("", "sharing: {timeSlicing: {resources: []}}", 1, "lists no resources"),
        ("", "sharing: {mps: {resources: [{name: gpu, replicas: 1}]}}", 1, "write 2 or more"),
    ];
    for (flags, config, expected, cause) in cases {
        host.write("config", config);
        let (status, labels, log) =
            run(&mut host.gfd(&format!("--dry-run --config-file=config {flags}")));
        assert!(
            status == expected && labels.is_empty() && log.contains(cause),
            "{flags} {config}: {log}"
        );
    }
}

#[test]
fn vgpu_is_read_from_pci_and_left_out_without_privilege() {
    let mut machine = t4s();
    machine.gpus[1]
        .set("vgpu", json!({"host_driver_version": "550.144.02", "host_driver_branch": "r550_00"}));
    let labels = |machine: &Machine| run(&mut Host::new(machine).gfd("--dry-run")).1;
    let found = labels(&machine);
    let vgpu = ["present", "host-driver-version", "host-driver-branch"]
        .map(|name| value(&found, &format!("vgpu.{name}")));
    assert_eq!(vgpu, ["true", "550.144.02", "r550_00"].map(Some));
    machine.rest.insert("pci_config_bytes".into(), 64.into());
    assert!(!labels(&machine).contains("vgpu"));
}

#[test]
fn a_lost_card_and_an_instance_with_no_name_cost_only_themselves() {
    let mut machine = Machine::eight_halved_a100s();
    machine.gpus[3].set("lost", true);
    machine.gpus[0].facts["mig_devices"][0]["gi_profile"] = 25.into();
    machine.gpus[0].facts["mig_devices"][0]["gi_profile_id"] = 99.into();
    let (status, labels, log) = run(&mut Host::new(&machine).gfd("--dry-run --mig-strategy=mixed"));
    assert_eq!(
        (status, value(&labels, "gpu.count"), value(&labels, "mig-3g.20gb.count")),
        (0, Some("7"), Some("13"))
    );
    assert!(log.contains("card 3 does not answer") && log.contains("no known name"), "{log}");
}

#[test]
fn with_no_driver_it_fails_unless_told_not_to() {
    let host = Host::new(&Machine::default());
    assert_eq!(run(&mut host.gfd("--dry-run")).0, 1);
    let (status, labels, _) =
        run(&mut host.gfd("--dry-run --no-timestamp --fail-on-init-error=false"));
    assert_eq!((status, labels.as_str()), (0, "nvidia.com/vgpu.present=false\n"));
}

#[test]
fn amd_flags_are_read_as_go_reads_them() {
    let host = Host::new(&Machine::default().with_amd("Acme Z9 (Rev B) OAM", 16368, 2));
    let labels =
        |flags: &str| run(&mut host.command("./k8s-node-labeller", &format!("-dry-run {flags}")));
    let vram = "amd.com/gpu.vram=16G\nbeta.amd.com/gpu.vram.16G=2\nbeta.amd.com/gpu.vram=16G\n";
    for flags in [
        "-vram",
        "--vram=T -family=false",
        "-v 4 -logtostderr -vram",
        "-vram false -family",
        "-family -vram -family=0",
    ] {
        assert_eq!(labels(flags).1, vram, "{flags}");
    }
    assert_eq!(labels("-driveri-src-version").1, "amd.com/gpu.driver-src-version=\n");
    assert_eq!(value(&labels("-product-name").1, "gpu.product-name"), Some("Acme_Z9_Rev_B_OAM"));
    assert_eq!(labels("-firmware").1.lines().count(), 2, "a block that fails is left out");
    assert_eq!(labels("-no-such-flag").0, 2);
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn eventually(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn the_daemon_reloads_on_sighup_outlives_the_driver_and_removes_its_file_at_exit() {
    let host = Host::new(&t4s());
    host.write(
        "config",
        "flags: {useNodeFeatureAPI: false, gfd: {outputFile: out, sleepInterval: 100ms}}",
    );
    let log = fs::File::create(host.0.path().join("log")).unwrap();
    let mut daemon = Daemon(host.gfd("--config-file=config").stderr(log).spawn().unwrap());
    let signal = |signal| kill_process(Pid::from_child(&daemon.0), signal).unwrap();
    let shows = |name, wanted| value(&host.read("out"), name) == Some(wanted);
    eventually("the first labels", || shows("gpu.product", "Tesla-T4"));

    let good = host.read("config");
    host.write("config", "version: v2");
    signal(Signal::HUP);
    eventually("the refusal", || host.read("log").contains("keeping the earlier settings"));
    host.write(
        "config",
        good + "\nsharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}",
    );
    signal(Signal::HUP);
    eventually("the new config", || shows("gpu.product", "Tesla-T4-SHARED"));

    let mut silent = t4s();
    silent.gpus.iter_mut().for_each(|gpu| gpu.set("lost", true));
    silent.write(host.0.path(), Nodes::Plain).unwrap();
    eventually("a pass with no card", || host.read("log").contains("no card answers"));
    fs::remove_file(host.0.path().join("usr/lib/x86_64-linux-gnu/nvml.facts")).unwrap();
    eventually("a failed pass", || host.read("log").contains("nvidia-smi"));
    assert!(shows("gpu.count", "2"));
    t4s().with_nvidia("Tesla T4", 15360, &[2]).write(host.0.path(), Nodes::Plain).unwrap();
    eventually("the third card", || shows("gpu.count", "3"));

    signal(Signal::TERM);
    assert!(daemon.0.wait().unwrap().success());
    assert!(!host.0.path().join("out").exists());
}
