//! Writes files under a host root.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

pub struct Tree<'a>(pub &'a Path);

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

    /// Only root can make a real node. For anyone else it is an empty file.
    pub fn device(&self, path: &str, major: u32, minor: u32) -> anyhow::Result<()> {
        self.put(path, |draft| {
            let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
            mknodat(CWD, draft, kind, mode, makedev(major, minor)).or_else(|_| fs::write(draft, ""))
        })
    }
}
