//! The life of one cluster from `tests/rig`. It goes down when dropped, and on Ctrl-C.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::shell::{Run, say};

static RUNNING: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn running() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn script() -> PathBuf {
    crate::project().join("tests/rig/cluster.sh")
}

fn command(directory: &Path, verb: &str) -> Command {
    let mut command = Command::new("bash");
    // Cargo sets it for tests, and the node's programs must not inherit it.
    command.env_remove("LD_LIBRARY_PATH").arg(script()).arg(directory).arg(verb);
    command
}

fn down(directory: &Path) {
    // In a group of its own, so that a second Ctrl-C does not cut it short.
    if let Err(error) = command(directory, "down").process_group(0).read() {
        say(format_args!("{error:#}"));
    }
}

pub struct Rig(PathBuf);

impl Rig {
    /// Only makes its directory.
    pub fn new() -> anyhow::Result<Self> {
        static HANDLER: Once = Once::new();
        let mut installed = Ok(());
        HANDLER.call_once(|| {
            installed = ctrlc::set_handler(|| {
                say("Interrupted; taking the cluster down");
                // The lock is never released, so no other cluster starts meanwhile.
                let directories = running();
                directories.iter().for_each(|directory| down(directory));
                std::process::exit(130);
            });
        });
        installed?;
        let directory = tempfile::Builder::new().prefix("aliquot-rig-").tempdir()?.keep();
        running().insert(directory.clone());
        Ok(Self(directory))
    }

    pub fn directory(&self) -> &Path {
        &self.0
    }

    pub fn command(&self, verb: &str) -> Command {
        command(&self.0, verb)
    }

    /// Leaves the cluster up after this process has ended.
    pub fn keep(&self) {
        running().remove(&self.0);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let mut directories = running();
        if directories.remove(&self.0) {
            down(&self.0);
        }
    }
}
