//! GPU Feature Discovery's settings: a flag, else the environment, else the config file, else
//! the default.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{env, fs};

use aliquot_devices::HostRoot;
use aliquot_devices::nvidia::Reading;
use aliquot_devices::nvidia::driver::Driver;
use aliquot_model::MigStrategy;
use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::job::{Job, Schedule};
use crate::labels::{neutral, nvidia};
use crate::sink::{Cluster, Sink};

pub struct Setting {
    /// The flag, and then its other names.
    pub names: &'static [&'static str],
    pub variables: &'static [&'static str],
    /// Its JSON pointer below `flags` in the config file.
    key: Option<&'static str>,
    /// A setting whose default is `true` or `false` is a switch.
    pub default: &'static str,
    pub help: &'static str,
}

const fn setting(
    names: &'static [&'static str],
    variables: &'static [&'static str],
    key: Option<&'static str>,
    default: &'static str,
    help: &'static str,
) -> Setting {
    Setting { names, variables, key, default, help }
}

#[rustfmt::skip]
pub static SETTINGS: [Setting; 18] = [
    setting(&["mig-strategy"], &["GFD_MIG_STRATEGY", "MIG_STRATEGY"], Some("/migStrategy"), "none", "none, single or mixed"),
    setting(&["fail-on-init-error"], &["GFD_FAIL_ON_INIT_ERROR", "FAIL_ON_INIT_ERROR"], Some("/failOnInitError"), "true", "Exit if there is no driver at the start"),
    setting(&["oneshot"], &["GFD_ONESHOT"], Some("/gfd/oneshot"), "false", "Label once and exit"),
    setting(&["no-timestamp"], &["GFD_NO_TIMESTAMP"], Some("/gfd/noTimestamp"), "false", "Leave out gfd.timestamp"),
    setting(&["sleep-interval"], &["GFD_SLEEP_INTERVAL"], Some("/gfd/sleepInterval"), "60s", "The time between passes, or infinite"),
    setting(&["output-file", "output", "o"], &["GFD_OUTPUT_FILE"], Some("/gfd/outputFile"), "/etc/kubernetes/node-feature-discovery/features.d/gfd", "Used with --use-node-feature-api=false; empty is standard output"),
    setting(&["machine-type-file"], &["GFD_MACHINE_TYPE_FILE"], Some("/gfd/machineTypeFile"), "/sys/class/dmi/id/product_name", "Where gpu.machine comes from"),
    setting(&["use-node-feature-api"], &["GFD_USE_NODE_FEATURE_API", "USE_NODE_FEATURE_API"], Some("/useNodeFeatureAPI"), "true", "Write a NodeFeature, and no file"),
    setting(&["label-node"], &[], None, "false", "Label the Node itself, with no Node Feature Discovery"),
    setting(&["device-discovery-strategy"], &["DEVICE_DISCOVERY_STRATEGY"], Some("/deviceDiscoveryStrategy"), "auto", "auto or nvml"),
    setting(&["driver-root-ctr-path", "container-driver-root"], &["DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT"], Some("/plugin/containerDriverRoot"), "/driver-root", "Where the driver is mounted, if the runtime does not add it"),
    setting(&["config-file"], &["GFD_CONFIG_FILE", "CONFIG_FILE"], None, "", "NVIDIA's YAML or JSON config, read again at SIGHUP"),
    setting(&["node-name"], &["NODE_NAME"], None, "", "The Node to label"),
    setting(&["namespace"], &["NAMESPACE"], None, "default", "The NodeFeature's namespace"),
    setting(&["pod-name"], &["POD_NAME"], None, "", "This pod, which comes to own the NodeFeature"),
    setting(&["kubeconfig"], &[], None, "", "For use outside a cluster, like KUBECONFIG"),
    setting(&["kube-api-qps"], &[], None, "", "Accepted, and not needed"),
    setting(&["kube-api-burst"], &[], None, "", "Accepted, and not needed"),
];

/// A switch's value, as Go's flags take it.
pub fn parse_switch(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 5]| words.contains(&text);
    let (on, off) =
        (is_among(["1", "t", "T", "TRUE", "True"]), is_among(["0", "f", "F", "FALSE", "False"]));
    text.parse().ok().or(on.then_some(true)).or(off.then_some(false))
}

/// Unknown keys are ignored, as the file is shared with NVIDIA's device plugin.
#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    version: Option<String>,
    flags: Value,
    sharing: Option<SharingSection>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SharingSection {
    time_slicing: Option<Replication>,
    mps: Option<Replication>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Replication {
    #[serde(default)]
    rename_by_default: bool,
    resources: Vec<Replicated>,
}

#[derive(Deserialize)]
struct Replicated {
    name: String,
    replicas: u32,
}

impl File {
    fn read(path: &str) -> anyhow::Result<Self> {
        ensure!(
            fs::metadata(path)?.len() <= 1 << 20,
            "it can have at most 1 MiB, as a ConfigMap can"
        );
        let options = serde_saphyr::options! { with_snippet: false };
        let file: Option<Self> =
            serde_saphyr::from_reader_with_options(fs::File::open(path)?, options)?;
        let file = file.unwrap_or_default();
        let version = file.version.as_deref().filter(|version| !version.is_empty()).unwrap_or("v1");
        ensure!(version == "v1", "its version is {version:?}; write `version: v1`");
        Ok(file)
    }

    fn sharing(&self) -> anyhow::Result<nvidia::Sharing> {
        let Some(SharingSection { time_slicing, mps }) = &self.sharing else {
            return Ok(Default::default());
        };
        let Some(active) = mps.as_ref().or(time_slicing.as_ref()) else {
            return Ok(Default::default());
        };
        ensure!(
            !active.resources.is_empty(),
            "sharing lists no resources; add one, or remove the section"
        );
        let mut replicas = BTreeMap::new();
        for Replicated { name, replicas: count } in &active.resources {
            ensure!(*count >= 2, "sharing gives {name} {count} replicas; write 2 or more");
            let name = name.strip_prefix("nvidia.com/").unwrap_or(name);
            replicas.entry(format!("nvidia.com/{name}")).or_insert(*count);
        }
        Ok(nvidia::Sharing {
            is_mps: mps.is_some(),
            is_renamed: active.rename_by_default,
            replicas,
        })
    }
}

struct Settings<'a> {
    flags: &'a BTreeMap<&'static str, String>,
    file: File,
}

impl Settings<'_> {
    fn text(&self, name: &str) -> String {
        let Some(setting) = SETTINGS.iter().find(|it| it.names[0] == name) else {
            return String::new();
        };
        // An empty variable is how a chart leaves one unset, but an empty path means something.
        let is_set = |value: &String| {
            !value.is_empty() || name == "output-file" || name == "machine-type-file"
        };
        let variable =
            || setting.variables.iter().filter_map(|variable| env::var(variable).ok()).find(is_set);
        let in_file = || match self.file.flags.pointer(setting.key?)? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            Value::Number(nanoseconds) if name == "sleep-interval" => {
                Some(format!("{nanoseconds}ns"))
            }
            other => Some(other.to_string()),
        };
        self.flags
            .get(name)
            .cloned()
            .or_else(variable)
            .or_else(in_file)
            .unwrap_or_else(|| setting.default.to_owned())
    }

    fn given(&self, name: &str) -> Option<String> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    fn switch(&self, name: &str) -> anyhow::Result<bool> {
        let text = self.text(name);
        parse_switch(&text).with_context(|| format!("{name} is {text:?}; write true or false"))
    }

    fn schedule(&self) -> anyhow::Result<Schedule> {
        let text = self.text("sleep-interval");
        let waiting = if text == "infinite" {
            Schedule::Infinite
        } else {
            let period = humantime::parse_duration(&text).ok();
            let period = period.with_context(|| {
                format!("sleep-interval is {text:?}; write 60s, 5m or infinite")
            })?;
            Schedule::Every(period.max(Duration::from_millis(100)))
        };
        Ok(if self.switch("oneshot")? { Schedule::Once } else { waiting })
    }

    fn sink(&self) -> anyhow::Result<Sink> {
        let node_name = self.given("node-name").ok_or("no node name; set --node-name or NODE_NAME");
        let cluster =
            Cluster { kubeconfig: self.given("kubeconfig").map(PathBuf::from), node_name };
        Ok(if self.switch("label-node")? {
            Sink::Node { cluster, owns: |key| nvidia::owns(key) || neutral::owns(key) }
        } else if self.switch("use-node-feature-api")? {
            Sink::NodeFeature {
                cluster,
                namespace: self.text("namespace"),
                pod_name: self.given("pod-name"),
            }
        } else {
            self.given("output-file").map_or(Sink::Stdout, |path| Sink::File(path.into()))
        })
    }
}

/// `flags` are those that were given, by their first name.
pub fn job(host: &HostRoot, flags: &BTreeMap<&'static str, String>) -> anyhow::Result<Job> {
    let mut settings = Settings { flags, file: File::default() };
    let path = settings.given("config-file").unwrap_or_default();
    if !path.is_empty() {
        settings.file = File::read(&path).with_context(|| path.clone())?;
    }
    let sharing = settings.file.sharing().with_context(|| path.clone())?;
    let strategy = settings.text("mig-strategy");
    let Ok(strategy) = MigStrategy::deserialize(Value::from(strategy.as_str())) else {
        bail!("mig-strategy is {strategy:?}; write none, single or mixed");
    };
    let discovery = settings.text("device-discovery-strategy");
    ensure!(
        discovery == "auto" || discovery == "nvml",
        "device-discovery-strategy is {discovery:?}; Aliquot supports auto and nvml"
    );

    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let timestamp = (!settings.switch("no-timestamp")?).then_some(started);
    let (host, machine_file) = (host.clone(), settings.text("machine-type-file"));
    let machine_file = if machine_file.starts_with("/sys/") {
        host.locate(machine_file)
    } else {
        machine_file.into()
    };
    let mount = PathBuf::from(settings.text("driver-root-ctr-path"));
    let mut needs_driver = settings.switch("fail-on-init-error")?;
    let read = move || {
        // The handle lasts for one pass only, so that it blocks no driver upgrade.
        let mut reading = match open(&host, &mount).and_then(|driver| driver.read(&host)) {
            Ok(reading) => reading,
            Err(error) if needs_driver => return Err(error.into()),
            Err(error) => {
                Reading { problems: vec![error.to_string()], ..Reading::without_driver(&host) }
            }
        };
        if reading.has_silent_card && reading.facts.cards.is_empty() && needs_driver {
            bail!("no card answers: {}", reading.problems.join("; "));
        }
        needs_driver |= !reading.facts.cards.is_empty();
        reading.facts.machine = fs::read_to_string(&machine_file).ok();
        let mut labels = nvidia::labels(&reading.facts, strategy, &sharing)?;
        labels.merge(nvidia::other_products(&reading.facts));
        labels.map.extend(timestamp.map(|time| (nvidia::TIMESTAMP.to_owned(), time.to_string())));
        labels.notes.extend(reading.problems);
        Ok(labels)
    };
    Ok(Job {
        read: Box::new(read),
        sink: settings.sink()?,
        schedule: settings.schedule()?,
        fails_fast: true,
    })
}

fn open(
    host: &HostRoot,
    mount: &Path,
) -> Result<Driver, aliquot_devices::nvidia::driver::NoDriver> {
    Driver::open(host, None).or_else(|error| Driver::open(host, Some(mount)).map_err(|_| error))
}
