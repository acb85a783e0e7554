//! The device nodes that open one MIG instance.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::host::HostRoot;
use crate::scan::DeviceNode;

/// Its minor number follows.
pub const NODE_PREFIX: &str = "/dev/nvidia-caps/nvidia-cap";

/// The driver makes none for a new instance. A container opens only those that its cgroup allows.
pub fn make_if_missing(host: &HostRoot, node: &DeviceNode) -> anyhow::Result<()> {
    let minor = node.path.to_str().and_then(|it| it.strip_prefix(NODE_PREFIX)?.parse().ok());
    let Some(minor) = minor.filter(|_| !host.has(&node.host_path)) else { return Ok(()) };
    let drivers = host.attribute("/proc/devices").unwrap_or_default();
    let major = drivers.lines().find_map(|it| it.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    let major = major.context("the host's /proc/devices does not list nvidia-caps")?;
    let path = host.locate(&node.host_path);
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o444))?)
}
