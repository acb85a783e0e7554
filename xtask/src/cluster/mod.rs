//! A real Kubernetes with simulated cards, and Aliquot installed from its chart and its image.

mod no_node;
mod rig;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, os, thread};

use aliquot_model::{NodeReport, Record};
use aliquot_sim::{Machine, Nodes};
use anyhow::{Context, anyhow, bail};
use rig::Rig;
use serde_json::{Value, json};

use crate::shell::{Run, say};
use crate::{image, tools};

pub const NODE: &str = "ash";
pub const NAMESPACE: &str = "aliquot";

/// Generous, because it only bounds how long a failure takes to show.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone)]
pub struct Setup {
    /// The `aliquot` binary.
    pub binary: PathBuf,
    pub machine: Machine,
    /// TOML for containerd's CRI plugin.
    pub containerd: String,
    /// For every component of a cluster with a node, as in `One=true,Other=false`.
    pub feature_gates: String,
    /// Each as for `helm --set`, or the name of one of the chart's files of values.
    pub values: Vec<String>,
    /// Whether the node, the pods and the Services have only IPv6 addresses.
    pub is_ipv6: bool,
    pub kubelet_root: &'static str,
}

pub fn serves_claims() -> bool {
    tools::kubernetes_version().as_str() >= "1.34"
}

impl Setup {
    pub fn new(binary: PathBuf, machine: Machine) -> Self {
        let (containerd, (feature_gates, values)) =
            ("enable_cdi = true".into(), Default::default());
        let (is_ipv6, kubelet_root) = (false, "/var/lib/kubelet");
        Self { binary, machine, containerd, feature_gates, values, is_ipv6, kubelet_root }
    }

    /// Lets a claim name amounts, where Kubernetes has claims at all.
    pub fn with_shared_claims(self) -> Self {
        let gates = if serves_claims() { "DRAConsumableCapacity=true" } else { "" };
        Self { feature_gates: gates.into(), ..self }
    }
}

pub struct Cluster {
    rig: Rig,
    /// Why there is no kubelet. Pods are then admitted and placed, but never run.
    pub no_node: Option<String>,
}

impl Cluster {
    /// With a kubelet where one can start, and with the control plane alone elsewhere.
    pub fn start(setup: &Setup) -> anyhow::Result<Self> {
        match Self::bare(setup) {
            Ok(cluster) => cluster.move_in(&setup.values).map(|()| cluster),
            Err(why) => Self::start_without_node(setup, format!("{why:#}")),
        }
    }

    /// A node with the machine's cards, and no Aliquot.
    pub fn bare(setup: &Setup) -> anyhow::Result<Self> {
        let cluster = Self { rig: node(setup)?, no_node: None };
        cluster.put_on_path(&setup.binary)?;
        cluster.change_machine(&setup.machine).map(|()| cluster)
    }

    /// Installs the chart, and waits until it works.
    pub fn move_in(&self, values: &[String]) -> anyhow::Result<()> {
        self.install(values)?;
        self.await_scheduler()?;
        let agent = ["rollout", "status", "daemonset", "-n", NAMESPACE, "--timeout=9s"];
        self.until("the agent to be ready", || self.kubectl(&agent).map(Some))?;
        self.until("the agent to publish its cards", || {
            let node = self.get(&["node", NODE])?;
            let report =
                node["metadata"]["annotations"][NodeReport::NAME].as_str().map(NodeReport::decode);
            Ok(report.transpose()?.filter(|it| it.stuck.is_none()).map(drop))
        })
    }

    pub fn start_without_node(setup: &Setup, why: String) -> anyhow::Result<Self> {
        let cluster = Self::control_plane(why)?;
        cluster.put_on_path(&setup.binary)?;
        cluster.install(&setup.values)?;
        no_node::stand_in(&cluster, setup)?;
        cluster.await_scheduler()?;
        no_node::await_lead(&cluster)?;
        Ok(cluster)
    }

    /// With no kubelet, for the reason `why`, and with no scheduler.
    pub fn control_plane(why: String) -> anyhow::Result<Self> {
        let rig = Rig::new()?;
        let mut path = tools::kubernetes()?;
        if Command::new("ip").arg("-V").output().is_err() {
            path.extend(tools::node_packages().map(|root| root.join("spare")));
        }
        rig.command("up").arg("control-plane").env("RIG_PATH", env::join_paths(path)?).read()?;
        Ok(Self { rig, no_node: Some(why) })
    }

    fn put_on_path(&self, binary: &Path) -> anyhow::Result<()> {
        let link =
            |name| os::unix::fs::symlink(binary, self.rig.directory().join("bin").join(name));
        Ok(["aliquot", "kubectl-aliquot"].into_iter().try_for_each(link)?)
    }

    pub fn aliquot(&self, words: &str) -> Command {
        let mut command = self.command("aliquot");
        command.args(words.split_whitespace());
        command
    }

    /// For one of the chart's accounts, such as `metrics`.
    pub fn token(&self, account: &str) -> anyhow::Result<String> {
        let name = format!("aliquot-{account}");
        Ok(self
            .kubectl(&["create", "token", &name, "-n", NAMESPACE, "--duration=48h"])?
            .trim()
            .to_owned())
    }

    /// Returns the whole reply. `address` has its port.
    pub fn get_over_tls(
        &self,
        address: &str,
        path: &str,
        token: Option<&str>,
    ) -> anyhow::Result<String> {
        let header = token.map(|it| format!("Authorization: Bearer {it}\r\n")).unwrap_or_default();
        let mut client = self.command("sh");
        client.args(["-c", "openssl s_client -quiet -connect $0 || true", address]);
        client.feed(&format!("GET {path} HTTP/1.0\r\n{header}\r\n"))?.read()
    }

    /// Writes one for the chart's account, which alone may write an assignment.
    pub fn schedulers_kubeconfig(&self) -> anyhow::Result<PathBuf> {
        let users = json!([{"name": "admin", "user": {"token": self.token("scheduler")?}}]);
        let admins = fs::read_to_string(self.rig.directory().join("kubeconfig"))?;
        let (all_but_users, _) = admins.split_once("users:").context("it has no users")?;
        let kubeconfig = self.rig.directory().join("scheduler.kubeconfig");
        fs::write(&kubeconfig, format!("{all_but_users}users: {users}\n"))?;
        Ok(kubeconfig)
    }

    /// Installs the chart, or upgrades it.
    pub fn install(&self, values: &[String]) -> anyhow::Result<()> {
        self.install_from(crate::project(), values)
    }

    /// The same, from any checkout of the project.
    pub fn install_from(
        &self,
        checkout: impl AsRef<Path>,
        values: &[String],
    ) -> anyhow::Result<()> {
        let (chart, mut helm) = (checkout.as_ref().join("charts/aliquot"), self.command("helm"));
        helm.args(["upgrade", "--install", "--create-namespace"]);
        helm.args(Self::release(&chart, values)).read().map(drop)
    }

    /// Helm's arguments for the release that these clusters run.
    pub fn release(chart: &Path, values: &[String]) -> Vec<String> {
        let own = [
            "aliquot".into(),
            chart.display().to_string(),
            format!("--namespace={NAMESPACE}"),
            "--set=image.repository=localhost/aliquot".into(),
            "--set=scheduler.kubeSchedulerImage.repository=localhost/kube-scheduler".into(),
            format!("--set=scheduler.kubeSchedulerImage.tag=v{}", tools::kubernetes_version()),
            // A second replica on the same node would only slow every test down.
            "--set=scheduler.replicas=1".into(),
        ];
        let flag = |value: &String| match value.contains('=') {
            true => format!("--set={value}"),
            false => format!("--values={}", chart.join(value).display()),
        };
        own.into_iter().chain(values.iter().map(flag)).collect()
    }

    /// Waits until the webhook routes a GPU pod.
    pub fn await_scheduler(&self) -> anyhow::Result<()> {
        // An older kubectl takes all that begins with a brace for JSON.
        let probe = "---\n{apiVersion: v1, kind: Pod, metadata: {name: probe}, spec: {containers: \
                     [{name: main, image: none, resources: {limits: {amd.com/gpu: 1}}}]}}";
        self.until("the webhook to answer", || {
            let create =
                ["create", "--dry-run=server", "-f", "-", "-o=jsonpath={.spec.schedulerName}"];
            Ok((self.command("kubectl").args(create).feed(probe)?.read()? == "aliquot")
                .then_some(()))
        })
    }

    /// Adds the machine's files to the node, over any that it has.
    pub fn change_machine(&self, machine: &Machine) -> anyhow::Result<()> {
        let root = tempfile::tempdir_in(self.rig.directory())?;
        machine.write(root.path(), Nodes::Real)?;
        self.graft(root.path())
    }

    pub fn graft(&self, root: &Path) -> anyhow::Result<()> {
        self.rig.command("graft").arg(root).read().map(drop)
    }

    /// A command that runs on the node, and can reach the API server.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.rig.command("run");
        command.arg(program);
        command
    }

    /// The API server's record of each write by Aliquot's accounts, one JSON object a line.
    pub fn writes(&self) -> anyhow::Result<String> {
        let calls = self.log("calls")?;
        Ok(calls.split_inclusive('\n').filter(|call| !call.contains(r#""verb":"get""#)).collect())
    }

    pub fn log(&self, component: &str) -> anyhow::Result<String> {
        Ok(fs::read_to_string(self.rig.directory().join(format!("log/{component}.log")))?)
    }

    /// Runs a program of the test's own as a component, named after its file.
    pub fn start_component(&self, program: &Path, arguments: &[&str]) -> anyhow::Result<()> {
        self.rig.command("start").arg(program).args(arguments).read().map(drop)
    }

    /// Where this process finds a file of the node's `/var/lib`.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.rig.directory().join(format!("root{path}"))
    }

    /// Kills a component, such as `kubelet`, and starts it again.
    pub fn restart(&self, component: &str) -> anyhow::Result<()> {
        self.rig.command("restart").arg(component).read().map(drop)
    }

    pub fn stop(&self, component: &str) -> anyhow::Result<()> {
        self.rig.command("stop").arg(component).read().map(drop)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> anyhow::Result<String> {
        self.command("kubectl").args(arguments).read()
    }

    pub fn get(&self, arguments: &[&str]) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&[&["get", "-o=json"], arguments].concat())?)?)
    }

    pub fn apply(&self, manifest: &str) -> anyhow::Result<()> {
        self.command("kubectl").args(["apply", "-f", "-"]).feed(manifest)?.read().map(drop)
    }

    /// Those of the default namespace.
    pub fn pods(&self) -> anyhow::Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(&["pods"])?["items"].take())?)
    }

    /// Polls until `check` gives a value. An error from it counts as "not yet".
    pub fn until<T>(
        &self,
        what: &str,
        mut check: impl FnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        let began = Instant::now();
        loop {
            match check() {
                Ok(Some(value)) => return Ok(value),
                last if began.elapsed() > PATIENCE => {
                    let last = last.err().map(|error| format!(": {error:#}")).unwrap_or_default();
                    bail!("gave up waiting for {what}{last}\n{}", self.diagnosis());
                }
                _ => thread::sleep(Duration::from_millis(400)),
            }
        }
    }

    fn diagnosis(&self) -> String {
        let questions = [
            "get pods --all-namespaces",
            "get events --all-namespaces --field-selector=type=Warning",
            "logs --namespace=aliquot --selector=app.kubernetes.io/name=aliquot --all-containers --prefix --tail=30",
        ];
        let ask = |question: &str| self.kubectl(&question.split(' ').collect::<Vec<_>>());
        questions
            .map(|question| ask(question).unwrap_or_else(|error| format!("{error:#}\n")))
            .concat()
    }

    /// Leaves the cluster up, and returns the start of a command line that drives it.
    pub fn keep(&self) -> String {
        self.rig.keep();
        format!("{} {}", rig::script().display(), self.rig.directory().display())
    }
}

fn node(setup: &Setup) -> anyhow::Result<Rig> {
    anyhow::ensure!(Command::new("id").arg("-u").read()?.trim() == "0", "a kubelet needs root");
    let packages = tools::node_packages()?;
    let path =
        [tools::kubernetes()?, vec![packages.join("usr/bin"), packages.join("spare")]].concat();
    let images = images(&setup.binary)?;
    let rig = Rig::new()?;
    let mut up = rig.command("up");
    up.arg("node")
        .env("RIG_PATH", env::join_paths(path)?)
        .env("RIG_FEATURE_GATES", &setup.feature_gates)
        .env("RIG_IPV6", if setup.is_ipv6 { "yes" } else { "" })
        .env("RIG_KUBELET_ROOT", setup.kubelet_root)
        .env("RIG_CNI", packages.join("usr/lib/cni"));
    up.env("RIG_IMAGES", images).env("RIG_CRI", &setup.containerd).read()?;
    Ok(rig)
}

/// Built once in each process, beside the binary.
fn images(binary: &Path) -> anyhow::Result<&'static Path> {
    static BUILT: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let build = || {
        say("Building the images");
        let directory = binary.with_file_name("test-images");
        fs::create_dir_all(&directory)?;
        image::for_tests(binary, &directory).context("building the images")?;
        anyhow::Ok(directory)
    };
    let built = BUILT.get_or_init(|| build().map_err(|error| format!("{error:#}")));
    built.as_deref().map_err(|error| anyhow!("{error}"))
}
