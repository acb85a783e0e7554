//! The kubelet's own record of which container got which `Allocate` reply.
//!
//! No API tells one init container's allocation from another's, so this internal file is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use aliquot_cluster::names::VISIBLE_DEVICES;
use aliquot_devices::HostRoot;
use aliquot_model::Uid;
use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::sockets::PLUGIN_DIRECTORY;
use super::{proto, slots};
use crate::container::Token;

const FILE: &str = "kubelet_internal_checkpoint";

/// One container that this agent, or an earlier one, gave a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub pod: Uid,
    pub container: String,
    pub resource: String,
    pub slots: BTreeSet<String>,
    pub token: Token,
}

/// What one container got of one resource, with no token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Foreign {
    pub pod: Uid,
    pub container: String,
    pub resource: String,
    pub ids: BTreeSet<String>,
    /// The reply's `NVIDIA_VISIBLE_DEVICES`, and its device nodes.
    pub visible: String,
    pub nodes: Vec<String>,
}

impl Foreign {
    /// Whether it is our own answer, for a resource that is served only to do nothing.
    pub fn is_filler(&self) -> bool {
        self.ids.iter().all(|id| slots::filler_number(id).is_some())
    }
}

#[derive(Debug, Default)]
pub struct Checkpoint {
    /// There is none on a node where no device plugin has registered yet.
    pub exists: bool,
    pub own: Vec<Entry>,
    pub foreign: Vec<Foreign>,
    /// The resources that a plugin serves, or did until lately.
    pub registered: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<RawEntry>>,
    registered_devices: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RawEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: Option<BTreeMap<String, Vec<String>>>,
    alloc_resp: Option<String>,
}

fn parse(text: &[u8]) -> serde_json::Result<Checkpoint> {
    let Data { pod_device_entries, registered_devices } =
        serde_json::from_slice::<File>(text)?.data;
    let registered = registered_devices.into_iter().flat_map(BTreeMap::into_keys).collect();
    let mut checkpoint = Checkpoint { exists: true, registered, ..Checkpoint::default() };
    for raw in pod_device_entries.into_iter().flatten() {
        let reply = raw.alloc_resp.and_then(|text| BASE64_STANDARD.decode(text).ok());
        let reply = reply.and_then(|bytes| proto::Allocation::decode(&bytes[..]).ok());
        let proto::Allocation { mut envs, devices, cdi_devices, .. } = reply.unwrap_or_default();
        let (pod, container, resource) =
            (Uid(raw.pod_uid.into()), raw.container_name, raw.resource_name);
        let ids = raw.device_ids.into_iter().flat_map(BTreeMap::into_values).flatten().collect();
        if let Some(token) = cdi_devices.iter().find_map(|it| Token::from_cdi_name(&it.name)) {
            checkpoint.own.push(Entry { pod, container, resource, slots: ids, token });
        } else {
            let visible = envs.remove(VISIBLE_DEVICES).unwrap_or_default();
            let nodes = devices.into_iter().map(|node| node.host_path).collect();
            checkpoint.foreign.push(Foreign { pod, container, resource, ids, visible, nodes });
        }
    }
    Ok(checkpoint)
}

pub fn read(host: &HostRoot) -> anyhow::Result<Checkpoint> {
    let path = Path::new(PLUGIN_DIRECTORY).join(FILE);
    if !host.has(&path) {
        return Ok(Checkpoint::default());
    }
    let checkpoint = fs::read(host.locate(&path)).and_then(|text| Ok(parse(&text)?));
    checkpoint.with_context(|| format!("reading the kubelet's {}", path.display()))
}

/// Calls `changed` whenever the kubelet has written the file.
pub async fn watch(host: &HostRoot, changed: impl Fn()) -> anyhow::Result<()> {
    let inotify = Inotify::init().context("watching files; raise fs.inotify.max_user_instances")?;
    inotify.watches().add(host.locate(PLUGIN_DIRECTORY), WatchMask::MOVED_TO).with_context(
        || format!("watching the host's {PLUGIN_DIRECTORY}; is --host-root right?"),
    )?;
    let mut events = inotify.into_event_stream([0; 1024])?;
    changed();
    while events.next().await.transpose()?.is_some() {
        changed();
    }
    bail!("the watch of {PLUGIN_DIRECTORY} ended")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A running pod's entries outlast the agent that answered. Never edit the sample: add one.
    #[test]
    fn the_first_releases_answers_are_known_as_ours() {
        let Checkpoint { own, foreign, .. } =
            parse(include_bytes!("samples/checkpoint-v1.json")).unwrap();
        let tokens: Vec<_> = own.iter().map(|it| it.token.as_str()).collect();
        assert_eq!(tokens, ["0b1c5e7dc4a84f0e9f430d6f1f6f2a10"]);
        assert_eq!(foreign.iter().map(Foreign::is_filler).collect::<Vec<_>>(), [true]);
    }
}
