//! Starts a test's cluster, or says loudly why it cannot.

use std::env;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};

use aliquot_core::inventory::Inventory;
use aliquot_core::record::Record;
use aliquot_sim::Machine;
use serde_json::Value;
use xtask::cluster::{Cluster, NODE, Setup};
use xtask::shell::{Run, say};

use crate::pods;

/// More would run into the kernel's limit on inotify instances.
const CLUSTERS_AT_ONCE: usize = 2;

static RUNNING: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

struct Turn;

impl Turn {
    fn wait() -> Self {
        let running = RUNNING.0.lock().unwrap();
        *RUNNING.1.wait_while(running, |running| *running >= CLUSTERS_AT_ONCE).unwrap() += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.0.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        RUNNING.1.notify_one();
    }
}

pub struct Testbed {
    cluster: Cluster,
    _turn: Turn,
}

impl Deref for Testbed {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// `cargo test --workspace` builds it in the directory above the tests.
pub fn binary() -> PathBuf {
    let binary = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("aliquot");
    assert!(binary.exists(), "no {}; run `cargo xtask test`", binary.display());
    binary
}

pub fn setup(machine: Machine) -> Setup {
    Setup::new(binary(), machine)
}

pub fn one_card(memory_mib: u64) -> Machine {
    Machine::default().with_nvidia("NVIDIA A10", memory_mib, &[0])
}

pub fn test_name() -> String {
    std::thread::current().name().unwrap_or_default().to_owned()
}

impl Testbed {
    /// Falls back on the control plane alone.
    pub fn start(setup: &Setup) -> Self {
        let _turn = Turn::wait();
        let cluster = Cluster::start(setup).unwrap();
        if let Some(why) = &cluster.no_node {
            let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
            let must_run = is_root && env::var("CI").is_ok_and(|value| value == "true");
            assert!(!must_run, "under CI=true as root the node must start: {why}");
            say(format_args!(
                "SKIPPED in {}: all that needs a kubelet, because {why}",
                test_name()
            ));
        }
        Self { cluster, _turn }
    }

    /// For a test that shows nothing without a kubelet.
    pub fn with_node(setup: &Setup) -> Option<Self> {
        Some(Self::start(setup)).filter(|testbed| testbed.no_node.is_none())
    }

    pub fn without_node(setup: &Setup) -> Self {
        let _turn = Turn::wait();
        Self {
            cluster: Cluster::start_without_node(setup, "it is not wanted".into()).unwrap(),
            _turn,
        }
    }

    pub fn inventory(&self) -> Inventory {
        let node = self.get(&["node", NODE]).unwrap();
        Inventory::decode(node["metadata"]["annotations"][Inventory::NAME].as_str().unwrap())
            .unwrap()
    }

    /// Waits until each label has its value, or is absent for `None`.
    pub fn await_labels(&self, wanted: &[(&str, Option<&str>)]) {
        let check = || {
            let labels = self.get(&["node", NODE])?["metadata"]["labels"].take();
            let is_met = wanted.iter().all(|(key, value)| labels[key].as_str() == *value);
            anyhow::ensure!(is_met, "{labels:#}");
            Ok(Some(()))
        };
        self.until(&format!("the labels {wanted:?}"), check).unwrap();
    }

    /// Applies the pod, and returns it once it runs.
    pub fn run(&self, manifest: &Value) -> Value {
        self.apply(&manifest.to_string()).unwrap();
        let name = pods::name(manifest);
        self.until(&format!("{name} to run"), || {
            Ok(Some(self.get(&["pod", name])?).filter(pods::is_running))
        })
        .unwrap()
    }

    pub fn shell(&self, script: &str) -> String {
        self.command("sh").args(["-c", script]).read().unwrap()
    }

    pub fn await_slots(&self, resource: &str, count: u32) {
        let offered =
            || anyhow::Ok(self.get(&["node", NODE])?["status"]["allocatable"][resource].take());
        let what = format!("{count} of {resource}");
        self.until(&what, || Ok((offered()? == count.to_string().as_str()).then_some(()))).unwrap();
    }

    /// Waits for the pods of the default namespace to satisfy `condition`, and returns them.
    pub fn await_pods(&self, what: &str, condition: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        self.until(what, || Ok(Some(self.pods()?).filter(|pods| condition(pods)))).unwrap()
    }

    /// Waits for an event about the object `name` that contains `text`, and returns it in full.
    pub fn await_event(&self, name: &str, text: &str) -> String {
        let about = format!("--field-selector=involvedObject.name={name}");
        let find = || {
            let events = self.get(&["events", "--all-namespaces", &about])?;
            let mut messages =
                events["items"].as_array().unwrap().iter().filter_map(|it| it["message"].as_str());
            Ok(messages.find(|message| message.contains(text)).map(String::from))
        };
        self.until(&format!("{name} to get an event with {text:?}"), find).unwrap()
    }

    /// The container of Aliquot's own pod that has this name, as `kill -9` from the node would.
    pub fn kill(&self, container: &str) {
        let pods = self.get(&["pods", "--namespace=aliquot"]).unwrap();
        let statuses =
            pods["items"].as_array().unwrap().iter().map(|pod| &pod["status"]["containerStatuses"]);
        let status = statuses
            .flat_map(|it| it.as_array().unwrap())
            .find(|it| it["name"] == container)
            .unwrap();
        self.kill_container(status);
    }

    pub fn kill_container(&self, status: &Value) {
        let id = status["containerID"].as_str().unwrap().trim_start_matches("containerd://");
        self.shell(&format!("ctr tasks kill --signal=SIGKILL {id}"));
    }
}
