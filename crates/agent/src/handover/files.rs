//! A token's files on the host: its CDI spec and its limits. A reboot clears both, and both
//! can be written again from the pod's record.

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
use crate::state::{STATE_DIRECTORY, replace};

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
        let Delivery { mut edits, limits, has_limiter } = delivery;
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
        let spec = cdi::Spec {
            cdi_version: cdi::VERSION.to_owned(),
            kind: KIND.to_owned(),
            devices: vec![cdi::Device { name: token.as_str().to_owned(), container_edits: edits }],
            container_edits: cdi::Edits::default(),
        };
        replace(&self.spec(token), &serde_json::to_vec_pretty(&spec)?)
    }

    /// Removes the files of every other token. containerd slows down as specs pile up.
    pub fn retain(&self, wanted: &HashSet<&Token>) -> io::Result<()> {
        let unwanted = |name: &str| Token::parse(name).filter(|token| !wanted.contains(token));
        for name in self.host.names(self.specs) {
            let stem = name.strip_prefix(SPEC_PREFIX).and_then(|rest| rest.strip_suffix(".json"));
            if let Some(token) = stem.and_then(unwanted) {
                fs::remove_file(self.spec(&token))?;
            }
        }
        for token in self.host.names(STATE_DIRECTORY).iter().filter_map(|name| unwanted(name)) {
            fs::remove_dir_all(self.host.locate(STATE_DIRECTORY).join(token.as_str()))?;
        }
        Ok(())
    }
}
