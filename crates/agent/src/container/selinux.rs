//! Under SELinux a container can read only files that are labelled for it. The loader passes over
//! a preload file that it cannot read, so without the label a share would start uncapped.

use std::io;
use std::path::Path;

use aliquot_devices::HostRoot;
use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

const ATTRIBUTE: &str = "security.selinux";
/// As for a volume that containers share.
const LABEL: &[u8] = b"system_u:object_r:container_file_t:s0\0";

/// `path` is on the host. It fails only where the policy is enforced.
pub fn label(host: &HostRoot, path: &Path) -> io::Result<()> {
    let Some(mode) = host.attribute("/sys/fs/selinux/enforce") else { return Ok(()) };
    let (file, mut present) = (host.locate(path), [0; LABEL.len()]);
    if lgetxattr(&file, ATTRIBUTE, &mut present).is_ok() && present == LABEL {
        return Ok(());
    }
    match lsetxattr(&file, ATTRIBUTE, LABEL, XattrFlags::empty()) {
        Err(error) if mode == "1" => Err(io::Error::other(format!(
            "SELinux would keep the container from its limits, as {} cannot be labelled container_file_t: {error}; install container-selinux",
            path.display()
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_that_cannot_be_labelled_stops_the_container_only_where_selinux_is_enforced() {
        let root = tempfile::tempdir().unwrap();
        let host = HostRoot::new(root.path());
        let verdict = || label(&host, Path::new("/absent")).is_ok();
        assert!(verdict());
        fs::create_dir_all(root.path().join("sys/fs/selinux")).unwrap();
        for (mode, starts) in [("0", true), ("1", false)] {
            fs::write(root.path().join("sys/fs/selinux/enforce"), mode).unwrap();
            assert_eq!(verdict(), starts);
        }
    }
}
