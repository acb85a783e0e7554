//! Has the kernel cap a container's memory too, where its driver can. No program can step around
//! that. A container's cgroup exists only once it runs, so for a moment the limiter is alone.

use std::fs;
use std::path::{Component, Path, PathBuf};

use aliquot_devices::HostRoot;
use aliquot_usage::Limits;
use anyhow::{Context, ensure};

use crate::context::Agent;
use crate::discovery::hardware::Hardware;

/// The second is that of a host which also has cgroups of version 1.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// From a process's `cgroup` file. A container may have put the process further down.
fn of_container(cgroups: &str, id: &str) -> Option<PathBuf> {
    let own = Path::new(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let outermost = own.ancestors().filter(|it| it.to_string_lossy().contains(id)).last()?;
    outermost.components().all(|it| matches!(it, Component::Normal(_))).then(|| outermost.into())
}

fn directory(host: &HostRoot, process: &Path, id: &str) -> Option<PathBuf> {
    let mount = MOUNTS.into_iter().find(|it| host.has(Path::new(it).join("cgroup.controllers")))?;
    Some(
        host.locate(mount)
            .join(of_container(&fs::read_to_string(process.join("cgroup")).ok()?, id)?),
    )
}

/// `process` is the directory in `/proc` of one of the container's.
pub async fn cap(
    agent: &Agent,
    (process, id): (&Path, &str),
    (limits, was_capped): (&Limits, bool),
    hardware: &Hardware,
) -> anyhow::Result<()> {
    let cgroup =
        directory(&agent.options.host, process, id).context("it has no cgroup of version 2")?;
    let mut is_any_capped = false;
    for limit in &limits.cards {
        let mut devices = hardware.gpus.iter().map(|gpu| &gpu.device);
        let device = devices.find(|it| it.id.0 == limit.id).context("its card is gone")?;
        let all = device.usable(device.memory).0;
        // One that has grown to all of it must lose its earlier cap.
        if limit.most_mib() < all || was_capped {
            let bytes = limit.most_mib().min(all).saturating_mul(1 << 20);
            agent.discoverer.lock().await.cap(&cgroup, device, bytes)?;
            is_any_capped = true;
        }
    }
    ensure!(is_any_capped, "it has all of its cards' memory");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_goes_on_the_containers_own_cgroup() {
        let found = |text: &str| of_container(text, "f00").map(|it| it.display().to_string());
        let scope = "kubepods.slice/pod1a_2b.slice/cri-containerd-f00.scope";
        assert_eq!(found(&format!("0::/{scope}/init.scope\n")).as_deref(), Some(scope));
        assert_eq!(
            found("4:memory:/a/f00\n0::/kubepods/pod1/f00\n").as_deref(),
            Some("kubepods/pod1/f00")
        );
        assert_eq!(["4:memory:/a/f00\n0::/\n", "0::/../../pod1/f00\n"].map(found), [None, None]);
    }
}
