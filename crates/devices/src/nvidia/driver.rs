//! Finds and opens the driver's library.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aliquot_model::hardware::faults::Fault;
use aliquot_model::{DeviceId, Problem};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::facts::Reading;
use super::ffi;
use crate::host::HostRoot;

pub const LIBRARY: &str = "libnvidia-ml.so.1";

/// The GPU Operator's comes first: a host that has it may keep the remains of an older driver.
/// The last is GKE's.
pub const DRIVER_ROOTS: [&str; 3] = ["/run/nvidia/driver", "/", "/home/kubernetes/bin/nvidia"];

pub const LIBRARY_DIRECTORIES: [&str; 10] = [
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
    "lib64",
    "lib",
    // Bottlerocket's, and then those of Talos.
    "usr/lib/nvidia/tesla",
    "usr/local/glibc/usr/lib",
    "usr/local/glibc/lib",
];

/// A card in trouble can report without end, and one look must not last for ever.
pub const MAX_EVENTS_AT_ONCE: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("{}", self.problem())]
pub enum NoDriver {
    NotInstalled { roots: Vec<String> },
    Silent { library: String, cause: NvmlError },
}

impl NoDriver {
    pub fn problem(&self) -> Problem {
        match self {
            Self::NotInstalled { roots } => Problem::new(
                format!(
                    "no {LIBRARY} in {}, under {}",
                    LIBRARY_DIRECTORIES.join(", "),
                    roots.join(" or ")
                ),
                "install the driver, or name its root with --nvidia-driver-root",
            ),
            Self::Silent { library, cause } => Problem::new(
                format!("{library} does not answer: {cause}"),
                "check that `nvidia-smi` works on the host",
            ),
        }
    }
}

/// An open handle. It blocks driver upgrades and MIG changes until it is dropped.
pub struct Driver {
    pub(super) nvml: Nvml,
    library: PathBuf,
    root: PathBuf,
    events: Option<ffi::Events>,
    subscribed: Vec<(usize, DeviceId)>,
}

impl Driver {
    /// `configured_root` is a path on the host, and replaces the usual places.
    pub fn open(host: &HostRoot, configured_root: Option<&Path>) -> Result<Self, NoDriver> {
        let load = |library: &Path, root: &Path| {
            let nvml = Nvml::builder().lib_path(library.as_os_str()).init();
            let nvml = nvml.map_err(|cause| NoDriver::Silent {
                library: library.display().to_string(),
                cause,
            })?;
            Ok(Self {
                nvml,
                library: library.to_owned(),
                root: root.to_owned(),
                events: None,
                subscribed: Vec::new(),
            })
        };
        // Outside a container the loader knows best, as it does for `nvidia-smi`.
        if host.mount() == Path::new("/") && configured_root.is_none() {
            match load(Path::new(LIBRARY), Path::new("/")) {
                Err(NoDriver::Silent { cause: NvmlError::LibloadingError(_), .. }) => {}
                answer => return answer,
            }
        }
        let roots = configured_root.map_or(DRIVER_ROOTS.map(Path::new).to_vec(), |root| vec![root]);
        for root in &roots {
            // A driver container's links are relative to its own root.
            let driver_root = HostRoot::new(host.locate(root));
            let mut places = LIBRARY_DIRECTORIES.iter().map(|dir| Path::new(dir).join(LIBRARY));
            if let Some(library) = places.find(|library| driver_root.has(library)) {
                return load(&driver_root.locate(library), root);
            }
        }
        let roots = roots.iter().map(|root| host.locate(root).display().to_string()).collect();
        Err(NoDriver::NotInstalled { roots })
    }

    /// Where the host has the driver's files.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The directory on the host whose `dev` holds the driver's device nodes.
    pub fn dev_root(&self, host: &HostRoot) -> &Path {
        if host.has(self.root.join("dev/nvidiactl")) { &self.root } else { Path::new("/") }
    }

    pub fn read(&self, host: &HostRoot) -> Result<Reading, NoDriver> {
        Reading::new(&self.nvml, host)
            .map_err(|cause| NoDriver::Silent { library: LIBRARY.to_owned(), cause })
    }

    /// Has the driver hold a cgroup, which is given by its directory, to `bytes` of a card.
    pub fn cap(&self, cgroup: &Path, card: &DeviceId, bytes: u64) -> Result<(), NvmlError> {
        let (card, cgroup) =
            (self.nvml.device_by_uuid(&*card.0)?, CString::new(cgroup.as_os_str().as_bytes())?);
        ffi::cap_cgroup(&self.library, &card, &cgroup, bytes)
    }

    /// The error events since the last call. The first call for a card only subscribes to them,
    /// and a card whose events cannot be had is added to the reading's problems.
    pub fn faults(&mut self, reading: &mut Reading) -> Vec<Fault> {
        if self.events.is_none() {
            self.events = ffi::Events::new(&self.nvml).ok();
        }
        let next = || self.events.as_ref()?.next(&self.nvml, &self.subscribed);
        let faults = std::iter::from_fn(next).take(MAX_EVENTS_AT_ONCE).flatten().collect();

        // A card that was gone and is back needs a new subscription.
        let cards = &reading.facts.cards;
        self.subscribed.retain(|(_, id)| cards.iter().any(|card| card.id == *id));
        for card in cards {
            if self.subscribed.iter().any(|(_, id)| *id == card.id) {
                continue;
            }
            let subscription = self.nvml.device_by_index(card.index.0).and_then(|device| {
                self.events.as_ref().ok_or(NvmlError::NotSupported)?.subscribe(&device)?;
                Ok((ffi::Events::key(&device), card.id.clone()))
            });
            match subscription {
                Ok(subscription) => self.subscribed.push(subscription),
                Err(cause) => {
                    reading.problems.push(format!("card {} reports no Xids: {cause}", card.index.0))
                }
            }
        }
        faults
    }
}
