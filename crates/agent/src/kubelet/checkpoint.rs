//! The kubelet's own record of which container got which `Allocate` reply.
//!
//! No API tells one init container's allocation from another's, so this internal file is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use aliquot_core::books::PodUid;
use aliquot_devices::HostRoot;
use anyhow::{Context, bail};
use base64::Engine;
use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use prost::Message;
use serde::Deserialize;
use tokio::sync::Notify;

use super::{PLUGIN_DIRECTORY, proto};
use crate::handover::Token;

const FILE: &str = "kubelet_internal_checkpoint";

/// One container that this agent, or an earlier one, gave a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub pod: PodUid,
    pub container: String,
    pub resource: String,
    pub slots: BTreeSet<String>,
    pub token: Token,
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

fn parse(text: &[u8]) -> serde_json::Result<Vec<Entry>> {
    let entries = serde_json::from_slice::<File>(text)?.data.pod_device_entries;
    let ours = |raw: RawEntry| {
        let reply = base64::engine::general_purpose::STANDARD.decode(raw.alloc_resp?).ok()?;
        let devices = proto::Allocation::decode(&reply[..]).ok()?.cdi_devices;
        Some(Entry {
            token: devices.iter().find_map(|device| Token::from_cdi_name(&device.name))?,
            pod: PodUid(raw.pod_uid),
            container: raw.container_name,
            resource: raw.resource_name,
            slots: raw.device_ids?.into_values().flatten().collect(),
        })
    };
    Ok(entries.into_iter().flatten().filter_map(ours).collect())
}

/// `None` on a node where no device plugin has registered yet.
pub fn read(host: &HostRoot) -> anyhow::Result<Option<Vec<Entry>>> {
    let path = Path::new(PLUGIN_DIRECTORY).join(FILE);
    if !host.has(&path) {
        return Ok(None);
    }
    let entries = fs::read(host.locate(&path)).and_then(|text| Ok(parse(&text)?));
    entries.map(Some).with_context(|| format!("reading the kubelet's {}", path.display()))
}

/// Rings `bell` whenever the kubelet has written the file.
pub async fn watch(host: &HostRoot, bell: &Notify) -> anyhow::Result<()> {
    let inotify = Inotify::init().context("watching files; raise fs.inotify.max_user_instances")?;
    inotify.watches().add(host.locate(PLUGIN_DIRECTORY), WatchMask::MOVED_TO).with_context(
        || format!("watching the host's {PLUGIN_DIRECTORY}; is --host-root right?"),
    )?;
    let mut events = inotify.into_event_stream([0; 1024])?;
    bell.notify_one();
    while events.next().await.transpose()?.is_some() {
        bell.notify_one();
    }
    bail!("the watch of {PLUGIN_DIRECTORY} ended")
}
