//! One look at everything on the host that a container's cards depend on.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;

use aliquot_core::inventory::{Health, Inventory, Vendor};
use aliquot_devices::{Gpu, HostRoot, Scan, amd, nvidia};

use crate::cdi::Edits;
use crate::driver_files::DriverFiles;
use crate::runtime::{ProbeError, Runtime};
use crate::{Config, chroot};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// A card that could not be handed over is unhealthy, with the reason.
    pub gpus: Vec<Gpu>,
    /// What every container of a vendor gets: control nodes and the driver's files.
    pub common: BTreeMap<Vendor, Edits>,
    pub runtime: Option<Runtime>,
}

impl Survey {
    pub fn inventory(&self) -> Inventory {
        Inventory { devices: self.gpus.iter().map(|gpu| gpu.device.clone()).collect() }
    }
}

/// A vendor's cards, and either the driver's files or why there are none.
type Findings = (Scan, Result<Edits, String>);

pub struct Surveyor {
    host: HostRoot,
    configured_root: Option<PathBuf>,
    driver: Option<nvidia::Driver>,
    driver_files: DriverFiles,
    runtime: Option<Runtime>,
    known: Inventory,
    logged: Vec<String>,
}

impl Surveyor {
    pub fn new(config: &Config) -> Self {
        Self {
            host: config.host.clone(),
            configured_root: config.nvidia_driver_root.clone(),
            driver: None,
            driver_files: DriverFiles::default(),
            runtime: None,
            known: Inventory::default(),
            logged: Vec::new(),
        }
    }

    /// Takes up what an earlier agent published, in case the driver is down now.
    pub fn recall(&mut self, published: Inventory) {
        self.known = published;
    }

    /// `pause` is the label by which the GPU Operator asks us to let go of the driver.
    pub fn survey(&mut self, probed: Result<Runtime, ProbeError>, pause: Option<String>) -> Survey {
        let runtime = match (probed, self.runtime.take()) {
            // No container starts while the runtime restarts, so its last answer can stand.
            (Ok(runtime), _) | (Err(ProbeError::Silent(_)), Some(runtime)) => Ok(runtime),
            (Err(ProbeError::Silent(why) | ProbeError::Unsupported(why)), _) => Err(why),
        };
        self.runtime = runtime.clone().ok();

        let mut survey = Survey { runtime: self.runtime.clone(), ..Survey::default() };
        let mut remarks = Vec::new();
        for vendor in Vendor::ALL {
            let findings = match vendor {
                Vendor::Nvidia => self.look_at_nvidia(pause.as_deref()),
                Vendor::Amd => amd::scan(&self.host)
                    .map(|scan| (scan, Ok(Edits::default())))
                    .map_err(|error| error.to_string()),
            };
            let (scan, files) = findings.unwrap_or_else(|why| {
                // The cards stay listed, so that a waiting pod is told why they take no pods.
                let unreachable = |device| Gpu { device, nodes: Vec::new() };
                let gpus = self.known.of(vendor).cloned().map(unreachable).collect();
                (Scan { gpus, problems: vec![why.clone()], ..Scan::default() }, Err(why))
            });
            remarks.extend(scan.problems.iter().map(|problem| format!("{vendor}: {problem}")));
            let blocked =
                runtime.as_ref().map_or_else(|why| Some(why.clone()), |it| it.obstacle(vendor));
            self.record(&mut survey, vendor, scan, files, blocked);
        }
        for remark in remarks.iter().filter(|remark| !self.logged.contains(remark)) {
            tracing::info!("{remark}");
        }
        (self.known, self.logged) = (survey.inventory(), remarks);
        survey
    }

    fn record(
        &self,
        survey: &mut Survey,
        vendor: Vendor,
        scan: Scan,
        files: Result<Edits, String>,
        blocked: Option<String>,
    ) {
        let blocked = files.as_ref().err().cloned().or(blocked);
        for mut gpu in scan.gpus {
            let mut nodes = scan.control_nodes.iter().chain(&gpu.nodes);
            let missing = nodes.find(|node| !self.host.has(&node.host_path));
            let missing =
                missing.map(|node| format!("the host has no {}", node.host_path.display()));
            if let Some(reason) = blocked.clone().or(missing) {
                gpu.device.health = Health::Unhealthy { reason };
            }
            survey.gpus.push(gpu);
        }
        let device_nodes = scan.control_nodes.iter().map(Into::into).collect();
        survey.common.extend(files.map(|files| (vendor, Edits { device_nodes, ..files })));
    }

    fn look_at_nvidia(&mut self, pause: Option<&str>) -> Result<Findings, String> {
        // On every early return the handle is dropped, and the next look loads the driver anew.
        let open = self.driver.take();
        if let Some(label) = pause {
            return Err(format!("the GPU Operator has paused the driver's clients ({label})"));
        }
        let host = &self.host;
        let is_new = open.is_none();
        let driver =
            open.map_or_else(|| nvidia::Driver::open(host, self.configured_root.as_deref()), Ok);
        let driver = driver.map_err(|error| error.to_string())?;
        let dev_root = driver.dev_root(host);
        if is_new && !host.has(dev_root.join("dev/nvidia-uvm")) {
            // CUDA would do this at its first call, but cannot from inside a container.
            let arguments = ["-u", "-c", "0"].map(OsStr::new);
            if let Err(error) = chroot::run(host, dev_root, "nvidia-modprobe", &arguments) {
                tracing::warn!(%error, "nvidia-modprobe did not load the nvidia-uvm module");
            }
        }
        let scan = driver.scan(host).map_err(|error| error.to_string())?;
        let files = self.driver_files.find(host, driver.root(), dev_root);
        self.driver = Some(driver);
        Ok((scan, files))
    }
}
