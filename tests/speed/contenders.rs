//! The programs that are compared, each as a process that ends when it is dropped.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{PostParams, Request};
use kube::{Api, Client, Config};
use serde_json::{Value, json};

const EXTENDER: &str = "127.0.0.1:8780";

/// High enough to hold nobody back.
const CLIENT_RATE: u32 = 5000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Alone,
    /// With no extender, but looking at every node, as it must for one.
    AloneOnAllNodes,
    Aliquot,
    Hami,
}

impl Contender {
    pub fn profile(self) -> &'static str {
        match self {
            Self::Alone => "default-scheduler",
            Self::AloneOnAllNodes => "default-scheduler-on-all-nodes",
            Self::Aliquot => "aliquot",
            Self::Hami => "hami-scheduler",
        }
    }
}

pub struct Process(Child);

impl Process {
    /// The most that it has had resident.
    pub fn peak_mib(&self) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line =
            status.lines().find_map(|it| it.strip_prefix("VmHWM:")).context("it has ended")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    /// The processor time that it has had, in all its threads.
    pub fn busy(&self) -> anyhow::Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>();
        Ok(Duration::from_millis(10 * ticks?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Programs {
    aliquot: PathBuf,
    hami: Option<PathBuf>,
    /// The cluster's directory.
    pub rig: PathBuf,
}

impl Programs {
    pub fn new(aliquot: PathBuf, hami: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut rig = PathBuf::from(env::var_os("KUBECONFIG").context("no cluster is up")?);
        rig.pop();
        Ok(Self { aliquot, hami, rig })
    }

    pub fn extenders(&self) -> impl Iterator<Item = Contender> {
        [Contender::Aliquot].into_iter().chain(self.hami.as_ref().map(|_| Contender::Hami))
    }

    fn spawn(&self, name: &str, command: &mut Command) -> anyhow::Result<Process> {
        let log = File::create(self.rig.join(format!("log/{name}.log")))?;
        Ok(Process(command.stdout(log.try_clone()?).stderr(log).spawn().context(name.to_owned())?))
    }

    /// Returns once it listens.
    pub fn extender(&self, contender: Contender) -> anyhow::Result<Option<Process>> {
        let mut command = match (contender, &self.hami) {
            (Contender::Aliquot, _) => {
                let mut aliquot = Command::new(&self.aliquot);
                aliquot.args(["scheduler", "--namespace=aliquot"]);
                aliquot.env("KUBECONFIG", self.rig.join("scheduler.kubeconfig"));
                aliquot
            }
            (Contender::Hami, Some(binary)) => {
                let names = json!({"nvidia": {"resourceCountName": "nvidia.com/gpu",
                    "resourceMemoryName": "nvidia.com/gpumem", "resourceCoreName": "nvidia.com/gpucores",
                    "resourceMemoryPercentageName": "nvidia.com/gpumem-percentage", "memoryFactor": 1}});
                fs::write(self.rig.join("hami.yaml"), names.to_string())?;
                let mut hami = Command::new(binary);
                hami.arg("--device-config-file").arg(self.rig.join("hami.yaml"));
                hami.arg(format!("--http_bind={EXTENDER}"));
                hami.args(["qps", "burst"].map(|it| format!("--kube-{it}={CLIENT_RATE}")));
                // Under its default, binpack, a burst of pods would queue for one node's lock.
                hami.arg("--node-scheduler-policy=spread");
                hami
            }
            _ => return Ok(None),
        };
        let mut process = self.spawn(contender.profile(), &mut command)?;
        while std::net::TcpStream::connect(EXTENDER).is_err() {
            ensure!(process.0.try_wait()?.is_none(), "{} has ended", contender.profile());
            thread::sleep(Duration::from_millis(2));
        }
        Ok(Some(process))
    }

    /// Aliquot's has its chart's settings, and HAMi's those of its own chart.
    pub async fn kube_scheduler(
        &self,
        client: &Client,
        contender: Contender,
        lifts_rate_limit: bool,
    ) -> anyhow::Result<Process> {
        let mut config = json!({"apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration", "profiles": [{"schedulerName": contender.profile()}]});
        if contender == Contender::Aliquot {
            let maps = Api::<ConfigMap>::namespaced(client.clone(), "aliquot");
            let data = maps.get("aliquot-scheduler").await?.data.unwrap_or_default();
            config = serde_saphyr::from_str(data.get("config.yaml").context("no config")?)?;
        } else if contender == Contender::AloneOnAllNodes {
            config["percentageOfNodesToScore"] = 100.into();
        } else if contender == Contender::Hami {
            let managed = ["nvidia.com/gpu", "nvidia.com/gpumem"];
            let managed = managed.map(|name| json!({"name": name, "ignoredByScheduler": true}));
            config["extenders"] = json!([{"urlPrefix": format!("http://{EXTENDER}"), "filterVerb": "filter",
                "bindVerb": "bind", "nodeCacheCapable": true, "httpTimeout": "30s", "managedResources": managed}]);
        }
        config["leaderElection"] = json!({"leaderElect": false});
        if lifts_rate_limit {
            config["clientConnection"] = json!({"qps": CLIENT_RATE, "burst": CLIENT_RATE});
        }
        // Not the administrator's, whose calls skip the API server's queues and its audit log.
        config["clientConnection"]["kubeconfig"] = json!(self.rig.join("scheduler.kubeconfig"));
        let file = self.rig.join("kube-scheduler.yaml");
        fs::write(&file, config.to_string())?;
        let mut command = Command::new("kube-scheduler");
        self.spawn("kube-scheduler", command.args(["--secure-port=0", "--config"]).arg(file))
    }
}

fn plain_client(address: &str) -> anyhow::Result<Client> {
    let mut config = Config::new(format!("http://{address}").parse()?);
    config.root_cert = Some(Vec::new());
    Ok(Client::try_from(config)?)
}

/// Calls the extender as kube-scheduler does.
pub struct Caller {
    client: Client,
    nodes: String,
}

impl Caller {
    pub fn new(nodes: impl Iterator<Item = String>) -> anyhow::Result<Self> {
        Ok(Self { client: plain_client(EXTENDER)?, nodes: Value::from_iter(nodes).to_string() })
    }

    /// How long the call took, if it gave the pod a node.
    pub async fn filter(&self, pod: &Pod) -> anyhow::Result<Option<Duration>> {
        let body = format!(r#"{{"Pod":{},"Nodes":null,"NodeNames":{}}}"#, json!(pod), self.nodes);
        let request = Request::new("/filter").create(&PostParams::default(), body.into())?;
        let began = Instant::now();
        let reply = self.client.request_text(request).await?;
        let took = began.elapsed();
        Ok(serde_json::from_str::<Value>(&reply)?["NodeNames"][0].is_string().then_some(took))
    }
}
