//! Changes the mounts of a container that runs.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use aliquot_devices::HostRoot;
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_remount, move_mount, open_tree,
    unmount,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::cdi::Mount;

/// Makes `mounts` anew, in order. `process` is the directory in `/proc` of one of its processes.
pub fn mount_again(host: &HostRoot, process: &Path, mounts: &[Mount]) -> io::Result<()> {
    let namespace = File::open(process.join("ns/mnt"))?;
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let sources = mounts.iter().map(|it| open_tree(CWD, host.locate(&it.host_path), copy));
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    let inside = || {
        // SAFETY: only the root and the working directory are unshared, and no file descriptor.
        // The thread ends with this closure.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        for Mount { container_path, .. } in mounts.iter().rev() {
            // Some went with the files that they were made on.
            _ = unmount(container_path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
        for (Mount { container_path, options, .. }, source) in mounts.iter().zip(&sources) {
            move_mount(source, "", CWD, container_path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
            flags.set(MountFlags::RDONLY, options.iter().any(|it| it == "ro"));
            mount_remount(container_path, flags, "")?;
        }
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .map_err(|_| io::Error::other("a thread failed"))?
}
