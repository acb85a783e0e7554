//! The kernel's own cap on a cgroup's memory of an AMD card, from Linux 6.15.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// `cgroup` is its directory. The kernel lists each region that it can cap, and keeps the old limit
/// without a word if more than the new one is in use.
pub fn cap(cgroup: &Path, pci: &str, bytes: u64) -> io::Result<()> {
    let (file, region) = (cgroup.join("dmem.max"), format!("drm/{pci}/vram "));
    let limit = || {
        let all = fs::read_to_string(&file)?;
        let own = all.lines().find_map(|line| Some(line.strip_prefix(&region)?.parse().ok()));
        own.ok_or(io::Error::from(io::ErrorKind::Unsupported))
    };
    if limit()? != Some(bytes) {
        File::options()
            .write(true)
            .open(&file)?
            .write_all(format!("{region}{bytes}\n").as_bytes())?;
    }
    (limit()? == Some(bytes)).then_some(()).ok_or(io::ErrorKind::ResourceBusy.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_set_only_where_the_kernel_lists_the_card() {
        let cgroup = tempfile::tempdir().unwrap();
        let (file, cap) =
            (cgroup.path().join("dmem.max"), |pci| cap(cgroup.path(), pci, 4 << 30).is_ok());
        assert!(!cap("0000:c0:00.0") && !file.exists());
        fs::write(&file, "drm/0000:c0:00.0/vram max\n").unwrap();
        assert_eq!([cap("0000:c1:00.0"), cap("0000:c0:00.0")], [false, true]);
        assert_eq!(fs::read_to_string(&file).unwrap(), "drm/0000:c0:00.0/vram 4294967296\n");
    }
}
