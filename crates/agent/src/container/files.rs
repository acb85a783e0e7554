//! A token's files on the host: its CDI spec and its limits. A reboot clears both, and both
//! can be written again from the pod's record or the claim.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_devices::HostRoot;
use aliquot_devices::cdi::{self, Mount, SPEC_PREFIX};
use aliquot_devices::files::{STATE_DIRECTORY, if_present, replace};
use aliquot_usage::{LIMITS_DIRECTORY, LIMITS_FILE, Limits};
use serde::Deserialize;

use super::spec::ContainerSpec;
use super::token::{KIND, Token};
use super::{limiter, selinux};
use crate::discovery::runtime::Runtime;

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

    pub fn has_limiter(&self, token: &Token) -> bool {
        self.directory(token).join(limiter::PRELOAD_FILE).exists()
    }

    pub fn directory(&self, token: &Token) -> PathBuf {
        self.host.locate(STATE_DIRECTORY).join(token.as_str())
    }

    /// Those of its spec's mounts that are of our own files, in order.
    pub fn mounts(&self, token: &Token) -> io::Result<Vec<Mount>> {
        let spec: serde_json::Value = serde_json::from_slice(&fs::read(self.spec(token))?)?;
        let mut mounts =
            Vec::<Mount>::deserialize(&spec["devices"][0]["containerEdits"]["mounts"])?;
        mounts.retain(|it| {
            it.container_path.starts_with(LIMITS_DIRECTORY)
                || it.container_path == Path::new(limiter::PRELOAD_PATH)
        });
        Ok(mounts)
    }

    /// Those of a token that has a spec.
    pub fn limits(&self, token: &Token) -> Option<Limits> {
        let file = self.directory(token).join(LIMITS_FILE);
        fs::read_to_string(file).ok().filter(|_| self.has(token))?.parse().ok()
    }

    /// The spec comes last, so whoever finds it finds the rest.
    pub fn write(&self, token: &Token, spec: ContainerSpec) -> io::Result<()> {
        let ContainerSpec { mut edits, limits, has_limiter, must_be_alone, parts } = spec;
        let directory = Path::new(STATE_DIRECTORY).join(token.as_str());
        let limits_file = directory.join(LIMITS_FILE);
        replace(&self.host.locate(&limits_file), limits.to_string().as_bytes())?;
        let inside = Path::new(LIMITS_DIRECTORY);
        let mut mounts = vec![
            Mount::read_only(&directory, inside),
            Mount::read_only(limits_file, inside.join(LIMITS_FILE)),
        ];
        if has_limiter {
            mounts.extend(limiter::deliver(self.host, &directory, &limits)?);
        }
        if must_be_alone {
            // Where another spec's limits have replaced these, it has no mount point.
            let mark = format!(".share-{}", token.as_str());
            limiter::ensure_file(&self.directory(token).join(&mark))?;
            mounts.push(Mount::read_only(directory.join(&mark), inside.join(mark)));
        }
        mounts.iter().try_for_each(|it| selinux::label(self.host, &it.host_path))?;
        edits.mounts.extend(mounts);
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

    /// All that have any file.
    pub fn tokens(&self) -> BTreeSet<Token> {
        let (specs, directories) = (self.host.names(self.specs), self.host.names(STATE_DIRECTORY));
        let stems =
            specs.iter().filter_map(|it| it.strip_prefix(SPEC_PREFIX)?.strip_suffix(".json"));
        stems.chain(directories.iter().map(String::as_str)).filter_map(Token::parse).collect()
    }

    pub fn remove(&self, token: &Token) -> io::Result<()> {
        if_present(fs::remove_file(self.spec(token)))?;
        if_present(fs::remove_dir_all(self.directory(token))).map(drop)
    }
}
