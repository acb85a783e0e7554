//! NVIDIA cards, through the driver's own `libnvidia-ml.so.1`.

use std::path::{Path, PathBuf};

use aliquot_core::inventory::{
    DEFAULT_SLOTS, Device, DeviceId, Health, Index, Minor, Mode, Vendor,
};
use aliquot_core::units::Mib;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::{DeviceNode, Gpu, HostRoot, Scan};

const LIBRARY: &str = "libnvidia-ml.so.1";

/// The GPU Operator's comes first: a host that has it may keep the remains of an older driver.
const DRIVER_ROOTS: [&str; 2] = ["/run/nvidia/driver", "/"];

const LIBRARY_DIRECTORIES: [&str; 7] = [
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
    "lib64",
    "lib",
];

/// CUDA fails without these, and the driver creates the second only on first use.
const CONTROL_NODES: [&str; 2] = ["/dev/nvidiactl", "/dev/nvidia-uvm"];
const OPTIONAL_CONTROL_NODES: [&str; 2] = ["/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

#[derive(Debug, thiserror::Error)]
pub enum NoDriver {
    #[error("no {LIBRARY} in {}, under {}; install the driver, or name its root with --nvidia-driver-root",
        LIBRARY_DIRECTORIES.join(", "), .roots.join(" or "))]
    NotInstalled { roots: Vec<String> },
    #[error("{library} does not answer: {cause}; check that `nvidia-smi` works on the host")]
    Silent { library: String, cause: NvmlError },
}

/// An open handle. It blocks driver upgrades and MIG changes until it is dropped.
pub struct Driver {
    nvml: Nvml,
    root: PathBuf,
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
            Ok(Self { nvml, root: root.to_owned() })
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

    pub fn scan(&self, host: &HostRoot) -> Result<Scan, NoDriver> {
        let silent = |cause| NoDriver::Silent { library: LIBRARY.to_owned(), cause };
        let mut scan = Scan::default();
        for index in 0..self.nvml.device_count().map_err(silent)? {
            match self.gpu(host, index) {
                Ok(gpu) => scan.gpus.push(gpu),
                Err(cause) => scan.problems.push(format!("card {index} does not answer: {cause}")),
            }
        }
        let optional = OPTIONAL_CONTROL_NODES.iter().map(|path| self.node(host, path));
        let required = CONTROL_NODES.iter().map(|path| self.node(host, path));
        scan.control_nodes =
            required.chain(optional.filter(|node| host.has(&node.host_path))).collect();
        Ok(scan)
    }

    fn node(&self, host: &HostRoot, path: &str) -> DeviceNode {
        let host_path = self.dev_root(host).join(path.trim_start_matches('/'));
        DeviceNode { path: path.into(), host_path }
    }

    fn gpu(&self, host: &HostRoot, index: u32) -> Result<Gpu, NvmlError> {
        let card = self.nvml.device_by_index(index)?;
        let minor = card.minor_number()?;
        let pci = supported(card.pci_info())?.and_then(|info| sysfs_address(&info.bus_id));
        let memory = supported(card.memory_info())?.map(|info| Mib::within_bytes(info.total));
        let is_cut = supported(card.mig_mode())?.is_some_and(|mode| mode.current != 0);

        let drm = pci.iter().flat_map(|pci| {
            host.drm_nodes(&format!("/sys/bus/pci/devices/{pci}")).collect::<Vec<_>>()
        });
        let drm = drm.map(|path| self.node(host, &path)).filter(|node| host.has(&node.host_path));
        let nodes =
            [self.node(host, &format!("/dev/nvidia{minor}"))].into_iter().chain(drm).collect();
        let device = Device {
            id: DeviceId(card.uuid()?),
            vendor: Vendor::Nvidia,
            index: Index(index),
            minor: Minor(minor),
            product: card.name()?,
            memory: memory.unwrap_or_default(),
            numa: pci.as_deref().and_then(|address| host.numa_node(address)),
            pci,
            slots: if is_cut { 0 } else { DEFAULT_SLOTS },
            mode: if is_cut { Mode::Mig } else { Mode::Shared },
            health: match memory {
                Some(_) => Health::Healthy,
                None => Health::Unhealthy { reason: "the driver reports no memory size".into() },
            },
        };
        Ok(Gpu { device, nodes })
    }
}

/// Tells a fact that this card or driver does not have from a failure.
fn supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => Ok(None),
        answer => answer.map(Some),
    }
}

/// NVML writes `00000000:1A:00.0` where sysfs has `0000:1a:00.0`.
fn sysfs_address(bus_id: &str) -> Option<String> {
    let (domain, rest) = bus_id.split_once(':')?;
    Some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase()))
}
