//! One look at everything on the host that a container's cards and the node's labels depend on.

mod chroot;
mod driver_files;
mod foreign;
mod nvidia;

use std::collections::{BTreeMap, BTreeSet};

use aliquot_core::inventory::{Device, DeviceId, Inventory, Vendor};
use aliquot_core::labels::{self, Labels, neutral};
use aliquot_core::settings::Settings;
use aliquot_devices::{Gpu, HostRoot, LOST, Scan, amd};

use crate::Config;
use crate::cdi::Edits;
use crate::runtime::{ProbeError, Runtime};
use crate::tenants::Tenants;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// A card that could not be handed over is unhealthy, with the reason.
    pub gpus: Vec<Gpu>,
    /// What every container of a vendor gets: control nodes and the driver's files.
    pub common: BTreeMap<Vendor, Edits>,
    pub runtime: Option<Runtime>,
    pub labels: Labels,
    /// The vendors whose drivers answered. `None` if the vendors' labels are another program's.
    pub labelled: Option<BTreeSet<Vendor>>,
    /// What is wrong with the settings.
    pub complaint: Option<String>,
    pub uncapped_namespaces: Vec<String>,
}

impl Survey {
    pub fn inventory(&self) -> Inventory {
        Inventory { devices: self.gpus.iter().map(|gpu| gpu.device.clone()).collect() }
    }
}

/// What a look is told from outside the host.
pub struct Circumstances {
    pub runtime: Result<Runtime, ProbeError>,
    pub pause: Option<String>,
    pub settings: Result<Settings, String>,
    pub tenants: Tenants,
}

/// What one vendor's driver says.
struct Findings {
    scan: Scan,
    files: Result<Edits, String>,
    labels: Labels,
}

pub struct Surveyor {
    host: HostRoot,
    nvidia: nvidia::Nvidia,
    amd: amd::FactReader,
    census: foreign::Census,
    runtime: Option<Runtime>,
    /// The last that could be read.
    settings: Settings,
    known: Inventory,
    missing: BTreeSet<DeviceId>,
    logged: Vec<String>,
}

impl Surveyor {
    pub fn new(config: &Config) -> Self {
        let (amd, census, runtime, known, missing, logged) = Default::default();
        let nvidia = nvidia::Nvidia::new(&config.host, config.nvidia_driver_root.clone());
        Self {
            host: config.host.clone(),
            nvidia,
            amd,
            census,
            runtime,
            settings: Settings::closed(),
            known,
            missing,
            logged,
        }
    }

    /// Takes up what an earlier agent published, in case the driver is down now.
    pub fn recall(&mut self, published: Inventory) {
        self.known = published;
    }

    pub fn survey(&mut self, circumstances: Circumstances) -> Survey {
        let Circumstances { runtime, pause, settings, tenants } = circumstances;
        let runtime = match (runtime, self.runtime.take()) {
            // No container starts while the runtime restarts, so its last answer can stand.
            (Ok(runtime), _) | (Err(ProbeError::Silent(_)), Some(runtime)) => Ok(runtime),
            (Err(ProbeError::Silent(why) | ProbeError::Unsupported(why)), _) => Err(why),
        };
        self.runtime = runtime.clone().ok();
        let complaint = settings.map(|settings| self.settings = settings).err();

        let mut survey = Survey {
            runtime: self.runtime.clone(),
            complaint,
            uncapped_namespaces: self.settings.uncapped_namespaces.clone(),
            labelled: self.settings.vendor_labels.then(BTreeSet::new),
            ..Survey::default()
        };
        let (were_missing, mut lost, mut remarks) =
            (std::mem::take(&mut self.missing), Vec::new(), Vec::new());
        let mut usage = BTreeMap::new();
        for vendor in Vendor::ALL {
            let findings = match vendor {
                Vendor::Nvidia => {
                    self.nvidia.look(&self.host, &self.settings, pause.as_deref(), &were_missing)
                }
                Vendor::Amd => self.look_at_amd(),
            };
            match findings {
                Ok(mut findings) => {
                    usage.append(&mut findings.scan.usage);
                    remarks
                        .extend(findings.scan.problems.iter().map(|it| format!("{vendor}: {it}")));
                    if findings.scan.has_silent_card {
                        lost.extend(self.unseen(vendor, &findings.scan.gpus, LOST));
                    }
                    let blocked = runtime
                        .as_ref()
                        .map_or_else(|why| Some(why.clone()), |it| it.obstacle(vendor));
                    self.record(&mut survey, vendor, findings, blocked);
                }
                // The cards stay listed and labelled, so that nothing blinks while a driver loads.
                Err(why) if self.host.has_card_of(vendor) => {
                    survey.gpus.extend(self.unseen(vendor, &[], &why));
                    remarks.push(format!("{vendor}: {why}"));
                }
                Err(_) => {}
            }
        }
        survey.labels.merge(neutral::labels(survey.gpus.iter().map(|gpu| &gpu.device)));
        let pods = tenants.footprints(&survey.gpus);
        let devices = survey.gpus.iter_mut().map(|gpu| &mut gpu.device);
        self.census.take(&self.host, devices, &usage, &pods, &self.known);
        survey.gpus.extend(lost);
        survey.gpus.sort_by_key(|gpu| (gpu.device.vendor, gpu.device.index));

        remarks.extend(survey.labels.notes.iter().cloned());
        remarks
            .iter()
            .filter(|it| !self.logged.contains(it))
            .for_each(|remark| tracing::warn!("{remark}"));
        (self.known, self.logged) = (survey.inventory(), remarks);
        survey
    }

    /// The devices that were known and are not among `seen`, marked with `reason`.
    fn unseen(&mut self, vendor: Vendor, seen: &[Gpu], reason: &str) -> Vec<Gpu> {
        let is_unseen = |device: &&Device| seen.iter().all(|gpu| gpu.device.id != device.id);
        let mark = |device: &Device| {
            let mut device = device.clone();
            self.missing.insert(device.id.clone());
            device.fail(reason.to_owned());
            Gpu::new(device, Vec::new())
        };
        self.known.of(vendor).filter(is_unseen).map(mark).collect()
    }

    fn record(
        &self,
        survey: &mut Survey,
        vendor: Vendor,
        findings: Findings,
        blocked: Option<String>,
    ) {
        let Findings { scan, files, labels } = findings;
        survey.complaint = survey.complaint.take().or(scan.unoffered);
        let blocked = files.as_ref().err().cloned().or(blocked);
        for mut gpu in scan.gpus {
            let mut nodes = scan.control_nodes.iter().chain(&gpu.nodes);
            let missing = nodes.find(|node| !self.host.has(&node.host_path));
            let missing =
                missing.map(|node| format!("the host has no {}", node.host_path.display()));
            blocked.clone().or(missing).into_iter().for_each(|reason| gpu.device.fail(reason));
            survey.gpus.push(gpu);
        }
        let device_nodes = scan.control_nodes.iter().map(Into::into).collect();
        survey.common.extend(files.map(|files| (vendor, Edits { device_nodes, ..files })));
        if let Some(labelled) = &mut survey.labelled {
            survey.labels.merge(labels);
            labelled.insert(vendor);
        }
    }

    fn look_at_amd(&mut self) -> Result<Findings, String> {
        let facts = self.amd.read(&self.host, self.settings.vendor_labels);
        let mut scan =
            amd::scan(&self.host).map_err(|error| error.to_string())?.under(&self.settings);
        let (facts, problems) = facts.map_err(|error| error.to_string())?;
        scan.problems = problems;
        let labels = labels::amd::labels(&facts, &labels::amd::KINDS);
        Ok(Findings { scan, files: Ok(Edits::default()), labels })
    }
}
