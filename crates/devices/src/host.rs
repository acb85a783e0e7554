//! The host's file system, wherever it is mounted.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use aliquot_model::Vendor;

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;

#[derive(Clone, Debug)]
pub struct HostRoot(PathBuf);

impl HostRoot {
    pub fn new(mount: impl Into<PathBuf>) -> Self {
        Self(mount.into())
    }

    pub fn mount(&self) -> &Path {
        &self.0
    }

    /// Where this process finds what the host calls `path`.
    ///
    /// Links are followed inside the root: `/var/run` and Debian's driver libraries are absolute
    /// links, which the kernel would resolve in our own container.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut pending, mut inside, mut links) = (parts(path.as_ref()), PathBuf::new(), 0);
        while let Some(part) = pending.pop() {
            if part == "/" {
                inside.clear();
            } else if part == ".." {
                inside.pop();
            } else if part != "." {
                match fs::read_link(self.0.join(&inside).join(&part)) {
                    Ok(target) if links < MAX_LINKS => {
                        links += 1;
                        pending.extend(parts(&target));
                    }
                    _ => inside.push(part),
                }
            }
        }
        self.0.join(inside)
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).exists()
    }

    /// A sysfs attribute, if it is there and not empty.
    pub fn attribute(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = fs::read_to_string(self.locate(path)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The sorted names in a directory, and none if it is missing.
    pub fn names(&self, directory: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.locate(directory)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The addresses of all the vendor's PCI devices.
    pub(crate) fn pci_devices(&self, vendor: Vendor) -> Vec<String> {
        let id = if vendor == Vendor::Nvidia { "0x10de" } else { "0x1002" };
        let mut addresses = self.names("/sys/bus/pci/devices");
        addresses
            .retain(|address| self.pci_attribute(address, "vendor").is_some_and(|it| it == id));
        addresses
    }

    /// Whether a card of the vendor's is plugged in, with or without a driver.
    pub fn has_card_of(&self, vendor: Vendor) -> bool {
        !self.pci_devices(vendor).is_empty()
    }

    /// The same, but not for a bridge or a switch, or for a card that is kept for virtual machines.
    pub fn has_gpu_of(&self, vendor: Vendor) -> bool {
        self.pci_devices(vendor).iter().any(|address| {
            let is_gpu = |class: String| class.starts_with("0x03") || class.starts_with("0x12");
            let driver = self.locate(format!("/sys/bus/pci/devices/{address}/driver"));
            self.pci_attribute(address, "class").is_none_or(is_gpu) && !driver.ends_with("vfio-pci")
        })
    }

    pub(crate) fn pci_attribute(&self, address: &str, name: &str) -> Option<String> {
        self.attribute(format!("/sys/bus/pci/devices/{address}/{name}"))
    }

    /// The kernel writes -1 on a machine with one node.
    pub(crate) fn numa_node(&self, address: &str) -> Option<u32> {
        self.pci_attribute(address, "numa_node")?.parse().ok()
    }

    /// The `/dev/dri` nodes of the device at `sysfs_path`, the render node last.
    pub(crate) fn drm_nodes(&self, sysfs_path: &str) -> Vec<String> {
        let names = self.names(format!("{sysfs_path}/drm")).into_iter();
        let nodes = names.filter(|name| name.starts_with("card") || name.starts_with("renderD"));
        nodes.map(|name| format!("/dev/dri/{name}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_bridge_and_a_card_for_virtual_machines_are_not_gpus_that_lack_a_driver() {
        for (class, driver, is_gpu) in [
            ("0x030200", "nouveau", true),
            ("0x060400", "pcieport", false),
            ("0x030200", "vfio-pci", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let device = root.path().join("sys/bus/pci/devices/0000:1a:00.0");
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("vendor"), "0x10de").unwrap();
            fs::write(device.join("class"), class).unwrap();
            symlink(format!("../../drivers/{driver}"), device.join("driver")).unwrap();
            assert_eq!(HostRoot::new(root.path()).has_gpu_of(Vendor::Nvidia), is_gpu, "{driver}");
        }
    }

    #[test]
    fn links_never_lead_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("var")).unwrap();
        for (link, target) in [("var/run", "/run"), ("var/up", "../../../etc"), ("loop", "/loop")] {
            symlink(target, root.path().join(link)).unwrap();
        }
        let host = HostRoot::new(root.path());
        let cases = [("/var/run/cdi", "run/cdi"), ("/var/up/x", "etc/x"), ("/loop", "loop")];
        for (path, inside) in cases {
            assert_eq!(host.locate(path), root.path().join(inside));
        }
    }
}
