//! Asks the container runtime whether it would apply a CDI spec.
//!
//! containerd 1.7 ignores CDI by default, in silence. Its own answer is used, not its files,
//! because distributions keep and merge those in many ways.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_devices::HostRoot;
use aliquot_model::{Check, Finding, Problem, Vendor};
use serde_json::Value;

#[allow(clippy::all, dead_code)]
mod proto {
    tonic::include_proto!("runtime.v1");
}

/// The usual one is last, as a host with k3s may run another containerd for Docker.
const SOCKETS: [&str; 5] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/containerd/containerd.sock",
];

const ENABLE_CDI: &str = "set enable_cdi = true in its CRI settings";
const DEFAULT_SPEC_DIRECTORY: &str = "/var/run/cdi";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runtime {
    pub is_containerd: bool,
    pub spec_directory: PathBuf,
    applies_cdi: bool,
    default_handler: String,
    /// The handlers that run NVIDIA's runtime, which applies a spec that the environment names.
    nvidia_handlers: BTreeSet<String>,
}

impl Runtime {
    /// Why no pod could get a card of this vendor.
    pub fn obstacle(&self, vendor: Vendor) -> Option<Problem> {
        let has_path =
            self.applies_cdi || vendor == Vendor::Nvidia && !self.nvidia_handlers.is_empty();
        (!has_path).then(|| Problem::new("containerd has CDI off", ENABLE_CDI))
    }

    /// A claim's reply can set no variable, so NVIDIA's runtime cannot stand in.
    pub fn dra_obstacle(&self) -> Option<Problem> {
        (!self.applies_cdi)
            .then(|| Problem::new("containerd has CDI off, which DRA needs", ENABLE_CDI))
    }

    pub fn depends_on_handler(&self) -> bool {
        !self.applies_cdi
    }

    /// Why a pod that runs under this handler, or under the default one, could not.
    pub fn handler_obstacle(&self, handler: Option<&str>) -> Option<String> {
        let handler = handler.unwrap_or(&self.default_handler);
        (!self.applies_cdi && !self.nvidia_handlers.contains(handler)).then(|| {
            format!(
                "containerd has CDI off, and the pod's runtime {handler:?} is not NVIDIA's; \
                 set runtimeClassName on the pod, or nvidia.runtimeClassName in Aliquot's chart"
            )
        })
    }

    /// What an operator should know of a node with NVIDIA's cards.
    pub fn remark(&self) -> Option<Finding> {
        let needs_class = self.handler_obstacle(None).is_some() && !self.nvidia_handlers.is_empty();
        let class = Check::RuntimeClass.problem(
            "containerd has CDI off, and NVIDIA's runtime is not its default",
            "set nvidia.runtimeClassName in Aliquot's chart to a RuntimeClass that exists, or turn CDI on",
        );
        needs_class.then_some(class)
    }

    pub fn from_answers(name: &str, version: &str, config: &Value) -> Result<Self, Problem> {
        let is_containerd = name == "containerd";
        if !is_containerd && name != "cri-o" {
            return Err(Problem::new(
                format!("the container runtime is {name:?}"),
                "use containerd or CRI-O",
            ));
        }
        // It has no such setting before 1.7, where it is off, or in later releases, where it is on.
        let by_default = !is_containerd || !version.trim_start_matches('v').starts_with("1.");
        let applies_cdi = config["enableCDI"].as_bool().unwrap_or(by_default);

        let listed = config["cdiSpecDirs"].as_array().filter(|_| applies_cdi).into_iter().flatten();
        let preferred =
            listed.filter_map(Value::as_str).max_by_key(|it| *it == DEFAULT_SPEC_DIRECTORY);

        let handlers = config["containerd"]["runtimes"].as_object().into_iter().flatten();
        let nvidia_handlers = handlers.filter(|(_, handler)| {
            let binary = Path::new(handler["options"]["BinaryName"].as_str().unwrap_or(""));
            binary.ends_with("nvidia-container-runtime")
                || binary.ends_with("nvidia-container-runtime.cdi")
        });
        let default_handler = config["containerd"]["defaultRuntimeName"].as_str().unwrap_or("");
        Ok(Self {
            is_containerd,
            spec_directory: preferred.unwrap_or(DEFAULT_SPEC_DIRECTORY).into(),
            applies_cdi,
            default_handler: default_handler.to_owned(),
            nvidia_handlers: nvidia_handlers.map(|(name, _)| name.clone()).collect(),
        })
    }
}

#[derive(Debug)]
pub enum ProbeError {
    /// It may only be restarting.
    Silent(Problem),
    Unsupported(Problem),
}

pub async fn probe(host: &HostRoot, configured: Option<&Path>) -> Result<Runtime, ProbeError> {
    let sockets = configured.map_or(SOCKETS.map(Path::new).to_vec(), |socket| vec![socket]);
    for socket in &sockets {
        let asked = tokio::time::timeout(Duration::from_secs(5), ask(host.locate(socket))).await;
        if let Ok(Ok((version, config))) = asked {
            return Runtime::from_answers(&version.runtime_name, &version.runtime_version, &config)
                .map_err(ProbeError::Unsupported);
        }
    }
    let tried: Vec<_> = sockets.iter().map(|socket| socket.display().to_string()).collect();
    let cause = format!("no container runtime answers at {}", tried.join(", "));
    Err(ProbeError::Silent(Problem::new(cause, "set agent.runtimeSocket in Aliquot's chart")))
}

async fn ask(socket: PathBuf) -> anyhow::Result<(proto::VersionReply, Value)> {
    let channel = crate::kubelet::sockets::connect(&socket).await?;
    let mut client = proto::runtime_service_client::RuntimeServiceClient::new(channel);
    let version = client.version(proto::VersionRequest {}).await?.into_inner();
    let status = client.status(proto::StatusRequest { verbose: true }).await?.into_inner();
    let config = status.info.get("config").map(|text| serde_json::from_str(text)).transpose()?;
    Ok((version, config.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_runtime_that_states_no_setting_is_judged_by_its_version() {
        let cases = [
            ("containerd", "v1.6.20", false),
            ("containerd", "v2.2.0", true),
            ("cri-o", "1.33.1", true),
        ];
        for (name, version, works) in cases {
            let runtime = Runtime::from_answers(name, version, &json!({})).unwrap();
            assert_eq!(runtime.obstacle(Vendor::Amd).is_none(), works, "{name} {version}");
        }
        assert!(Runtime::from_answers("docker", "27", &json!({})).is_err());
    }

    #[test]
    fn with_cdi_off_only_nvidia_pods_under_nvidias_runtime_get_cards() {
        let handler = |binary: &str| json!({"options": {"BinaryName": binary}});
        let config = json!({"enableCDI": false, "containerd": {"defaultRuntimeName": "runc", "runtimes": {
            "runc": {"options": null},
            "nvidia": handler("/usr/bin/nvidia-container-runtime"),
            "nvidia-legacy": handler("/usr/bin/nvidia-container-runtime.legacy"),
        }}});
        let runtime = Runtime::from_answers("containerd", "1.7.24", &config).unwrap();
        assert!(
            runtime.obstacle(Vendor::Nvidia).is_none() && runtime.obstacle(Vendor::Amd).is_some()
        );
        for (handler, works) in
            [(Some("nvidia"), true), (Some("nvidia-legacy"), false), (None, false)]
        {
            assert_eq!(runtime.handler_obstacle(handler).is_none(), works, "{handler:?}");
        }
    }

    #[test]
    fn specs_go_where_the_runtime_looks() {
        for (listed, chosen) in
            [(["/var/run/cdi", "/etc/cdi"], "/var/run/cdi"), (["/a", "/b"], "/b")]
        {
            let config = json!({"enableCDI": true, "cdiSpecDirs": listed});
            let runtime = Runtime::from_answers("containerd", "1.7.24", &config).unwrap();
            assert_eq!(runtime.spec_directory, Path::new(chosen));
        }
    }
}
