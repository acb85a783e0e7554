//! The Container Device Interface: the edits that a runtime makes to a container.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::scan::DeviceNode;

/// The oldest that has `hostPath` on device nodes. containerd refuses versions newer than itself.
pub const VERSION: &str = "0.5.0";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub cdi_version: String,
    pub kind: String,
    #[serde(default, skip_deserializing)]
    pub devices: Vec<Device>,
    #[serde(default, skip_serializing)]
    pub container_edits: Edits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub container_edits: Edits,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Edits {
    pub env: Vec<String>,
    /// Never taken from a host's spec, which could list other cards.
    #[serde(skip_deserializing)]
    pub device_nodes: Vec<Node>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
}

impl Edits {
    pub fn extend(&mut self, Self { env, device_nodes, mounts, hooks }: Self) {
        self.env.extend(env);
        self.device_nodes.extend(device_nodes);
        self.mounts.extend(mounts);
        self.hooks.extend(hooks);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub path: PathBuf,
    pub host_path: PathBuf,
}

impl From<&DeviceNode> for Node {
    fn from(node: &DeviceNode) -> Self {
        Self { path: node.path.clone(), host_path: node.host_path.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

impl Mount {
    pub fn read_only(host_path: impl Into<PathBuf>, container_path: impl Into<PathBuf>) -> Self {
        Self::bind(host_path, container_path, "ro")
    }

    /// With these options the runtime also drops a `noexec` that the host's `/run` has.
    pub fn bind(
        host_path: impl Into<PathBuf>,
        container_path: impl Into<PathBuf>,
        access: &str,
    ) -> Self {
        let options = [access, "nosuid", "nodev", "bind"].map(String::from).into();
        Self {
            host_path: host_path.into(),
            container_path: container_path.into(),
            options,
            kind: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub hook_name: String,
    pub path: PathBuf,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}

pub const SPEC_PREFIX: &str = "aliquot-";
