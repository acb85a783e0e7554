//! A token's files on the host: its CDI spec and its limits. A reboot clears both, and both
//! can be written again from the pod's record or the claim.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_devices::HostRoot;
use aliquot_usage::{LIMITS_DIRECTORY, LIMITS_FILE, Limits};

use super::decide::Delivery;
use super::limiter;
use super::token::{KIND, Token};
use crate::cdi::{self, Mount};
use crate::runtime::Runtime;
use crate::state::{STATE_DIRECTORY, if_present, replace};

pub const SPEC_PREFIX: &str = "aliquot-";

pub struct Files<'a> {
    host: &'a HostRoot,
    specs: &'a Path,
}

impl<'a> Files<'a> {
    pub fn new(host: &'a HostRoot, runtime: &'a Runtime) -> Self {
        Self { host, specs: &runtime.spec_directory }
    }

    fn spec(&self, token: &Token) -> PathBuf {
        self.host.locate(self.specs).join(format!("{SPEC_PREFIX}{}.json", token.as_str()))
    }

    pub fn has(&self, token: &Token) -> bool {
        self.spec(token).exists()
    }

    /// Those of a token that has a spec.
    pub fn limits(&self, token: &Token) -> Option<Limits> {
        let file = self.host.locate(STATE_DIRECTORY).join(token.as_str()).join(LIMITS_FILE);
        fs::read_to_string(file).ok().filter(|_| self.has(token))?.parse().ok()
    }

    /// The spec comes last, so whoever finds it finds the rest.
    pub fn write(&self, token: &Token, delivery: Delivery) -> io::Result<()> {
        let Delivery { mut edits, limits, has_limiter, parts } = delivery;
        let directory = Path::new(STATE_DIRECTORY).join(token.as_str());
        let limits_file = directory.join(LIMITS_FILE);
        replace(&self.host.locate(&limits_file), limits.to_string().as_bytes())?;
        edits.mounts.extend([
            Mount::read_only(&directory, LIMITS_DIRECTORY),
            Mount::read_only(limits_file, Path::new(LIMITS_DIRECTORY).join(LIMITS_FILE)),
        ]);
        if has_limiter {
            edits.mounts.extend(limiter::deliver(self.host, &directory, &limits)?);
        }
        let device = |name, container_edits| cdi::Device { name, container_edits };
        let parts = parts.into_iter().enumerate().map(|(at, device_nodes)| {
            device(token.part(at), cdi::Edits { device_nodes, ..cdi::Edits::default() })
        });
        let spec = cdi::Spec {
            cdi_version: cdi::VERSION.to_owned(),
            kind: KIND.to_owned(),
            devices: [device(token.as_str().to_owned(), edits)].into_iter().chain(parts).collect(),
            container_edits: cdi::Edits::default(),
        };
        replace(&self.spec(token), &serde_json::to_vec_pretty(&spec)?)
    }

    /// Removes the files of every other token. containerd slows down as specs pile up.
    pub fn retain(&self, wanted: &HashSet<&Token>) -> io::Result<()> {
        let (specs, directories) = (self.host.names(self.specs), self.host.names(STATE_DIRECTORY));
        let stems =
            specs.iter().filter_map(|it| it.strip_prefix(SPEC_PREFIX)?.strip_suffix(".json"));
        let tokens = stems.chain(directories.iter().map(String::as_str)).filter_map(Token::parse);
        tokens.filter(|token| !wanted.contains(token)).try_for_each(|token| self.remove(&token))
    }

    pub fn remove(&self, token: &Token) -> io::Result<()> {
        if_present(fs::remove_file(self.spec(token)))?;
        if_present(fs::remove_dir_all(self.host.locate(STATE_DIRECTORY).join(token.as_str())))
            .map(drop)
    }
}
