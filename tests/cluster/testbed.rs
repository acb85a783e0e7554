//! Starts a test's cluster, or says loudly why it cannot.

use std::env;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_model::{Inventory, Record};
use aliquot_sim::Machine;
use anyhow::Context;
use serde_json::{Value, json};
use xtask::cluster::{Cluster, NODE, Setup};
use xtask::shell::{Run, say};
pub use xtask::tested_binary as binary;

use crate::pods;
use crate::queue::{Kind, Turn};

const UNWANTED: &str = "it is not wanted";

pub const AS_SCHEDULER: &str = "--as=system:serviceaccount:aliquot:aliquot-scheduler";

/// The API server's address for the kubelet alone, from `tests/rig/cluster.sh`.
const KUBELETS_API: &str = "10.200.0.2/32";

/// Leaves a shared cluster as it was after the install. A pod may go between the listing and its
/// patch, and one that keeps a finalizer fails the deletion.
const RESET: &str = r#"
    kubectl delete deployments,replicasets,pdb,quota --all
    kubectl get pods -o name | xargs -r kubectl patch -p '{"metadata": {"finalizers": null}}' || true
    kubectl delete nodes --field-selector=metadata.name!=ash
    kubectl uncordon ash
    kubectl delete pods --all --timeout=2m $0
    kubectl delete events --all --wait=false
"#;

static HAS_HAD_NODE: AtomicBool = AtomicBool::new(false);

pub struct Testbed {
    /// Taken only as it is dropped.
    cluster: Option<Cluster>,
    turn: Turn,
}

impl Deref for Testbed {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if self.turn.0.is_some() && !std::thread::panicking() {
            let haste = if self.no_node.is_some() { "--force" } else { "--now" };
            self.command("sh").args(["-ec", RESET, haste]).read().unwrap();
            self.turn.hand_on(self.cluster.take().unwrap());
        }
    }
}

pub fn setup(machine: Machine) -> Setup {
    Setup::new(binary(), machine)
}

pub fn one_card(memory_mib: u64) -> Machine {
    Machine::default().with_nvidia("NVIDIA A10", memory_mib, &[0])
}

pub fn two_cards() -> Machine {
    Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1])
}

fn kind(setup: &Setup, has_node: bool) -> Kind {
    let Setup { binary: _, machine, containerd, feature_gates, values, is_ipv6, kubelet_root } =
        setup;
    json!([machine, containerd, feature_gates, values, is_ipv6, kubelet_root, has_node]).to_string()
}

pub fn test_name() -> String {
    std::thread::current().name().unwrap_or_default().to_owned()
}

fn skip(why: &str) {
    assert!(!HAS_HAD_NODE.load(Relaxed), "a node can start here, and this one did not: {why}");
    leave_out("all that needs a kubelet", why);
}

fn leave_out(what: &str, why: &str) {
    let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
    let must_run = is_root && env::var("CI").is_ok_and(|value| value == "true");
    assert!(!must_run, "under CI=true as root nothing may be skipped: {why}");
    say(format_args!("SKIPPED in {}: {what}, because {why}", test_name()));
}

/// Whether a program could be had.
pub fn has<T>(program: anyhow::Result<T>) -> bool {
    program.map_err(|why| leave_out("all", &format!("{why:#}"))).is_ok()
}

impl Testbed {
    /// Falls back on the control plane alone.
    pub fn start(setup: &Setup) -> Self {
        Self::take(None, || Cluster::start(setup)).noting_node()
    }

    /// A node with the machine's cards, and no Aliquot yet.
    pub fn before_install(setup: &Setup) -> Option<Self> {
        let (turn, _) = Turn::wait(None);
        let cluster = Cluster::bare(setup).map_err(|why| skip(&format!("{why:#}"))).ok()?;
        Some(Self { cluster: Some(cluster), turn }.noting_node())
    }

    /// For a test that shows nothing without a kubelet.
    pub fn with_node(setup: &Setup) -> Option<Self> {
        Some(Self::start(setup)).filter(|testbed| testbed.no_node.is_none())
    }

    /// The same, for a test that changes neither the machine nor the chart's values.
    pub fn shared(setup: &Setup) -> Option<Self> {
        let testbed = Self::take(Some(kind(setup, true)), || Cluster::start(setup));
        Some(testbed.noting_node()).filter(|testbed| testbed.no_node.is_none())
    }

    pub fn without_node(setup: &Setup) -> Self {
        Self::take(None, || Cluster::start_without_node(setup, UNWANTED.into()))
    }

    pub fn shared_without_node(setup: &Setup) -> Self {
        Self::take(Some(kind(setup, false)), || Cluster::start_without_node(setup, UNWANTED.into()))
    }

    fn take(kind: Option<Kind>, start: impl FnOnce() -> anyhow::Result<Cluster>) -> Self {
        let (turn, used) = Turn::wait(kind);
        say(format_args!("Running {}", test_name()));
        Self { cluster: Some(used.unwrap_or_else(|| start().unwrap())), turn }
    }

    fn noting_node(self) -> Self {
        match &self.no_node {
            Some(why) => skip(why),
            None => HAS_HAD_NODE.store(true, Relaxed),
        }
        self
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

    pub fn aliquot_json(&self, words: &str) -> Value {
        serde_json::from_str(&self.aliquot(words).arg("-o=json").read().unwrap()).unwrap()
    }

    /// A command gives each agent only a few seconds, so on a busy machine one answer may lack a part.
    pub fn await_output(&self, words: &str, condition: impl Fn(&str) -> bool) -> String {
        let check = || {
            let output = self.aliquot(words).read()?;
            anyhow::ensure!(condition(&output), "{output}");
            Ok(Some(output))
        };
        self.until(&format!("`aliquot {words}` to print what is expected"), check).unwrap()
    }

    pub fn await_clean_diagnosis(&self) {
        self.await_output("doctor", |it| {
            it.lines().filter(|line| !line.starts_with("Held by ")).eq(["0 problems, 0 warnings"])
        });
    }

    /// That of `agent` or `scheduler`.
    pub fn address_of(&self, component: &str) -> String {
        let selector = format!("-l=app.kubernetes.io/component={component}");
        self.kubectl(&[
            "get",
            "pods",
            "-n=aliquot",
            &selector,
            "-o=jsonpath={.items[0].status.podIP}",
        ])
        .unwrap()
    }

    /// The metrics of `agent` or `scheduler`.
    pub fn scrape(&self, component: &str) -> String {
        let port = if component == "agent" { 9394 } else { 9395 };
        let (address, token) =
            (format!("{}:{port}", self.address_of(component)), self.token("metrics").unwrap());
        let reply = self.get_over_tls(&address, "/metrics", Some(&token)).unwrap();
        reply.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// The node's id for the process of the pod's first container.
    pub fn pid_of(&self, pod: &Value) -> u32 {
        let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
        let (id, tasks) = (id.trim_start_matches("containerd://"), self.shell("ctr tasks ls"));
        tasks.split_whitespace().skip_while(|it| *it != id).nth(1).unwrap().parse().unwrap()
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
        self.signal(status, "SIGKILL");
    }

    pub fn signal(&self, status: &Value, signal: &str) {
        let id = status["containerID"].as_str().unwrap().trim_start_matches("containerd://");
        self.shell(&format!("ctr tasks kill --signal={signal} {id}"));
    }

    /// A restarting kubelet judges its pods without waiting for device plugins, and fails one that
    /// has an ended GPU container if the plugin is not back yet. No plugin can be sure to win that
    /// race, so here the kubelet is kept from its pods until all have registered.
    pub fn restart_kubelet(&self) {
        const BANNER: &str = "\"Kubelet version\"";
        let checkpoint =
            self.shell("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
        let checkpoint: Value = serde_json::from_str(&checkpoint).unwrap();
        let devices = checkpoint["Data"]["RegisteredDevices"].as_object().unwrap();
        let served = devices.iter().filter(|(_, ids)| ids[0].is_string());
        let resources: Vec<_> = served.map(|(it, _)| format!("resourceName=\"{it}\"")).collect();
        // The log goes on across restarts, and an earlier kubelet's lines prove nothing.
        let starts = self.log("kubelet").unwrap().matches(BANNER).count();
        self.shell(&format!("ip address del {KUBELETS_API} dev lo"));
        self.restart("kubelet").unwrap();
        let is_back = || {
            let log = self.log("kubelet")?;
            let latest = log.split(BANNER).nth(starts + 1).context("the kubelet is starting")?;
            let updates =
                || latest.lines().filter(|line| line.contains("Processed device updates"));
            Ok(resources.iter().all(|it| updates().any(|line| line.contains(it))).then_some(()))
        };
        self.until("the agent to register again", is_back).unwrap();
        self.shell(&format!("ip address add {KUBELETS_API} dev lo"));
    }

    /// The kubelet, every container and all of ours in `/run` go, and the kubelet's checkpoints stay.
    pub fn reboot_as(&self, machine: &Machine) {
        self.shell(
            "kill -STOP $(cat $(dirname $KUBECONFIG)/cmd/kubelet.pid)
            for task in $(ctr tasks ls -q); do ctr tasks kill --signal=SIGKILL $task || true; done
            rm -r /run/cdi/aliquot-* /run/aliquot",
        );
        self.change_machine(machine).unwrap();
        self.restart("kubelet").unwrap();
    }

    /// As another scheduler would. `flags` are kubectl's.
    pub fn bind(&self, pod: &str, annotations: Value, flags: &[&str]) -> anyhow::Result<String> {
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "target": {"name": NODE},
            "metadata": {"name": pod, "annotations": annotations}});
        let path = format!("--raw=/api/v1/namespaces/default/pods/{pod}/binding");
        self.command("kubectl")
            .args(["create", &path, "-f", "-"])
            .args(flags)
            .feed(&binding.to_string())?
            .read()
    }

    /// One with slots and no kubelet.
    pub fn add_node(&self, name: &str, annotations: Value) {
        let capacity = json!({"cpu": 64, "memory": "256Gi", "pods": 110, "nvidia.com/gpu": 10});
        let node = json!({"apiVersion": "v1", "kind": "Node", "status": {"capacity": capacity},
            "metadata": {"name": name, "annotations": annotations}});
        self.apply(&node.to_string()).unwrap();
    }

    /// Returns the whole reply. `target` is written as `ADDRESS/PORT/VERB`.
    pub fn post(&self, target: &str, body: &Value) -> String {
        self.post_with(target, "", body)
    }

    /// Each of `headers` ends its own line.
    pub fn post_with(&self, target: &str, headers: &str, body: &Value) -> String {
        self.exchange("exec 3<>/dev/tcp/$0; cat >&3; cat <&3", (target, headers), body)
    }

    pub fn post_over_tls(&self, target: &str, body: &Value) -> String {
        self.exchange("openssl s_client -quiet -connect ${0/\\//:} || true", (target, ""), body)
    }

    fn exchange(&self, script: &str, (target, own): (&str, &str), body: &Value) -> String {
        let ((address, verb), body) = (target.rsplit_once('/').unwrap(), body.to_string());
        let headers =
            format!("{own}Content-Type: application/json\r\nContent-Length: {}", body.len());
        let request = format!("POST /{verb} HTTP/1.0\r\n{headers}\r\n\r\n{body}");
        self.command("bash").args(["-c", script, address]).feed(&request).unwrap().read().unwrap()
    }
}
