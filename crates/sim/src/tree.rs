//! Writes files under a host root.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::Value;

const STAND_IN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/drivers.so"));
const CUDA: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuda.so"));

/// What stands for a device in `/dev`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nodes {
    /// Empty files, which anyone can make and open.
    Plain,
    /// Real nodes, which a container runtime needs and only root can make.
    Real,
}

pub struct Tree<'a>(pub &'a Path, pub Nodes);

impl Tree<'_> {
    pub fn locate(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    /// Makes the entry beside its place and renames it, so that no reader sees half of it.
    fn put(
        &self,
        path: &str,
        make: impl FnOnce(&Path) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let target = self.locate(path);
        let draft = target.with_added_extension("draft");
        fs::create_dir_all(target.parent().unwrap_or(self.0))
            .and_then(|()| make(&draft))
            .and_then(|()| fs::rename(&draft, &target))
            .with_context(|| format!("writing {}", target.display()))
    }

    pub fn file(&self, path: &str, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
        self.put(path, |draft| fs::write(draft, content))
    }

    pub fn program(&self, path: &str, script: &str) -> anyhow::Result<()> {
        self.put(path, |draft| {
            fs::write(draft, script)?;
            fs::set_permissions(draft, fs::Permissions::from_mode(0o755))
        })
    }

    pub fn link(&self, path: &str, target: &str) -> anyhow::Result<()> {
        self.put(path, |draft| symlink(target, draft))
    }

    /// Installs the stand-in library as `directory/name`, with the facts that it answers from.
    pub fn stand_in(
        &self,
        directory: &str,
        name: &str,
        facts_name: &str,
        facts: &Value,
    ) -> anyhow::Result<()> {
        let mut lines = String::new();
        flatten("", facts, &mut lines);
        self.file(&format!("{directory}/{facts_name}"), lines)?;
        self.file(&format!("{directory}/{name}"), STAND_IN)
    }

    /// Installs the stand-in for CUDA as `directory/name`, with the file that its processes share.
    pub fn cuda(&self, directory: &str, name: &str) -> anyhow::Result<()> {
        self.file(&format!("{directory}/{name}"), CUDA)?;
        self.link(&format!("{directory}/libcuda.so.1"), name)?;
        self.file(&format!("{directory}/cuda.state"), "")
    }

    /// A PCI device below `parent` in `/sys/devices`. Returns its path below `/sys`.
    pub fn pci_device(
        &self,
        parent: Option<&str>,
        address: &str,
        attributes: &[(&str, &str)],
    ) -> anyhow::Result<String> {
        let own_root = format!("pci{}", address.rsplit_once(':').map_or(address, |(bus, _)| bus));
        let device = format!("devices/{}/{address}", parent.unwrap_or(&own_root));
        for (name, value) in attributes {
            self.file(&format!("/sys/{device}/{name}"), format!("{value}\n"))?;
        }
        self.link(&format!("/sys/bus/pci/devices/{address}"), &format!("../../../{device}"))?;
        Ok(device)
    }

    pub fn device(&self, path: &str, major: u32, minor: u32) -> anyhow::Result<()> {
        if self.1 == Nodes::Plain {
            return self.file(path, "");
        }
        self.put(path, |draft| {
            let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
            Ok(mknodat(CWD, draft, kind, mode, makedev(major, minor))?)
        })
    }
}

/// One `path=value` line for each scalar, and a `length` for each array.
fn flatten(path: &str, value: &Value, lines: &mut String) {
    let mut line =
        |text: &str| lines.push_str(&format!("{}={text}\n", path.trim_start_matches('/')));
    match value {
        Value::Null => {}
        Value::String(text) => line(text),
        Value::Bool(_) | Value::Number(_) => line(&value.to_string()),
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, field)| flatten(&format!("{path}/{name}"), field, lines));
        }
        Value::Array(items) => {
            flatten(&format!("{path}/length"), &items.len().into(), lines);
            (0..).zip(items).for_each(|(at, item)| flatten(&format!("{path}/{at}"), item, lines));
        }
    }
}
