//! Finds the kubelet's root directory, which k0s, MicroK8s and `--root-dir` move.

use std::path::{Path, PathBuf};

use aliquot_devices::HostRoot;
use aliquot_model::Uid;

const USUAL: &str = "/var/lib/kubelet";

pub const POD_RESOURCES_SOCKET: &str = "pod-resources/kubelet.sock";

/// The kubelet has mounted the token of our own `pod` below it, however it was configured.
pub fn find(host: &HostRoot, pod: Option<&Uid>) -> PathBuf {
    let mounts = host.attribute("/proc/1/mountinfo").unwrap_or_default();
    let volumes = pod.map(|uid| format!("/pods/{uid}/volumes/"));
    let points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
    let roots = points.filter_map(|point| Some(point.split_once(volumes.as_ref()?)?.0));
    // Some hosts show the pods' directory in a second place too.
    let roots = roots.map(Path::new).filter(|root| host.has(root.join(POD_RESOURCES_SOCKET)));
    roots.min_by_key(|root| root.as_os_str().len()).unwrap_or(Path::new(USUAL)).to_owned()
}

#[cfg(test)]
mod tests {
    use aliquot_devices::files::replace;

    use super::*;

    #[test]
    fn the_root_is_where_our_own_volumes_and_the_kubelets_socket_are() {
        let directory = tempfile::tempdir().unwrap();
        let host = HostRoot::new(directory.path());
        let mount = |root| format!("9 1 0:5 / {root}/pods/own/volumes/token rw - tmpfs tmpfs rw\n");
        let mounts = ["/copy", "/var/lib/k0s/kubelet"].map(mount).concat();
        replace(&host.locate("/proc/1/mountinfo"), mounts.as_bytes()).unwrap();
        replace(&host.locate("/var/lib/k0s/kubelet").join(POD_RESOURCES_SOCKET), b"").unwrap();
        let found = |uid: &str| find(&host, Some(&Uid(uid.into())));
        assert_eq!([found("own"), found("other")], ["/var/lib/k0s/kubelet", USUAL].map(Path::new));
    }
}
