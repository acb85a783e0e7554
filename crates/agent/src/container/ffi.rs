//! Works in the mounts of a container that runs.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use aliquot_devices::HostRoot;
use aliquot_devices::cdi::Mount;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, openat, statat};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_remount, move_mount, open_tree,
    unmount,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

const COPY: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// Makes `mounts` anew, in order. `process` is the directory in `/proc` of one of its processes.
pub fn mount_again(host: &HostRoot, process: &Path, mounts: &[Mount]) -> io::Result<()> {
    let sources = mounts.iter().map(|it| open_tree(CWD, host.locate(&it.host_path), COPY));
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    inside(process, || {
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
    })
}

/// The start of the file that a mount at `path` hides.
pub fn read_hidden(process: &Path, path: &Path) -> io::Result<String> {
    inside(process, || {
        // A copy has none of the mounts below it.
        let directory = open_tree(CWD, path.parent().unwrap_or(path), COPY)?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let name = path.file_name().unwrap_or_default();
        let kind =
            FileType::from_raw_mode(statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
        if !kind.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        io::read_to_string(File::from(openat(directory, name, flags, Mode::empty())?).take(4096))
    })
}

fn inside<T: Send>(process: &Path, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let namespace = File::open(process.join("ns/mnt"))?;
    let inside = || {
        // SAFETY: only the root and the working directory are unshared, and no file descriptor.
        // The thread ends with this closure.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .map_err(|_| io::Error::other("a thread failed"))?
}
