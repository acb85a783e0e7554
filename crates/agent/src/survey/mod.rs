//! One look at everything on the host that a container's cards and the node's labels depend on.

mod chroot;
mod driver_files;
mod foreign;
mod nvidia;
mod owners;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use aliquot_core::dra;
use aliquot_core::finding::{Check, Finding};
use aliquot_core::inventory::{Device, DeviceId, Health, Inventory, Mode, Vendor};
use aliquot_core::labels::{self, Labels, neutral};
use aliquot_core::settings::Settings;
use aliquot_core::status::Status;
use aliquot_devices::{Gpu, HostRoot, LOST, Scan, amd};
pub use owners::Cgroups;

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
    pub hard_compute_cap: bool,
    /// Whether the limiter can be kept only where the host runs no programs.
    pub is_noexec: bool,
}

impl Survey {
    /// Whether all that it would give a container is still there. A driver's upgrade ends that.
    pub fn is_current(&self, host: &HostRoot) -> bool {
        let mounts = self.common.values().flat_map(|it| &it.mounts).map(|it| &it.host_path);
        let usable = self.gpus.iter().filter(|gpu| gpu.device.health == Health::Healthy);
        mounts
            .chain(usable.flat_map(|gpu| &gpu.nodes).map(|it| &it.host_path))
            .all(|it| host.has(it))
    }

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
struct Answer {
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
    pub fn new(host: &HostRoot, nvidia_driver_root: Option<PathBuf>) -> Self {
        let (amd, census, runtime, known, missing, logged) = Default::default();
        let nvidia = nvidia::Nvidia::new(host, nvidia_driver_root);
        Self {
            host: host.clone(),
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

    pub fn nvidia_driver(&self) -> Option<&aliquot_devices::nvidia::Driver> {
        self.nvidia.driver.as_ref()
    }

    /// Takes up what an earlier agent published, in case the driver is down now.
    pub fn recall(&mut self, published: Inventory) {
        self.nvidia.recall(&published);
        self.known = published;
    }

    pub fn survey(&mut self, circumstances: Circumstances) -> (Survey, Status) {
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
            hard_compute_cap: self.settings.hard_compute_cap,
            is_noexec: crate::handover::executable_directory(&self.host).is_none(),
            labelled: self.settings.vendor_labels.then(BTreeSet::new),
            ..Survey::default()
        };
        let (were_missing, mut lost, mut remarks) =
            (std::mem::take(&mut self.missing), Vec::new(), Vec::new());
        let (mut usage, mut findings) = (BTreeMap::new(), Vec::new());
        for vendor in Vendor::ALL {
            let answer = match vendor {
                Vendor::Nvidia => {
                    self.nvidia.look(&self.host, &self.settings, pause.as_deref(), &were_missing)
                }
                Vendor::Amd => self.look_at_amd(),
            };
            match answer {
                Ok(mut answer) => {
                    usage.append(&mut answer.scan.usage);
                    remarks.extend(answer.scan.problems.iter().map(|it| format!("{vendor}: {it}")));
                    if answer.scan.has_silent_card {
                        lost.extend(self.unseen(vendor, &answer.scan.gpus, LOST));
                    }
                    findings.extend(self.record(&mut survey, vendor, answer, &runtime));
                }
                // The cards stay listed and labelled, so that nothing blinks while a driver loads.
                Err(why) if self.host.has_card_of(vendor) => {
                    survey.gpus.extend(self.unseen(vendor, &[], &why));
                    // A server's own display adapter is often AMD's, and needs no driver of ours.
                    let is_unsure = vendor == Vendor::Amd && self.known.of(vendor).next().is_none();
                    let finding =
                        Check::Driver.told(&why, "check the kernel log").only_warning_if(is_unsure);
                    findings.extend(self.host.has_gpu_of(vendor).then_some(finding));
                    remarks.push(format!("{vendor}: {why}"));
                }
                Err(_) => {}
            }
        }
        survey.labels.merge(neutral::labels(survey.gpus.iter().map(|gpu| &gpu.device)));
        findings.extend(settle_modes(&mut survey, &tenants));
        let mut pods = tenants.footprints(&survey.gpus);
        pods.extend(tenants.claim_footprints());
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

        findings.extend(
            survey
                .complaint
                .iter()
                .map(|it| Check::Settings.told(it, "correct the chart's `gpus` values")),
        );
        let cgroups = |pid| Cgroups::of(&self.host, pid);
        let attribute = |(id, usage)| (id, owners::attribute(&usage, &tenants.pods, cgroups));
        (
            survey,
            Status {
                cards: usage.into_iter().map(attribute).collect(),
                findings,
                ..Status::default()
            },
        )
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

    /// Returns what is wrong with the way from the vendor's cards to a container.
    fn record(
        &self,
        survey: &mut Survey,
        vendor: Vendor,
        Answer { scan, files, labels }: Answer,
        runtime: &Result<Runtime, String>,
    ) -> Vec<Finding> {
        survey.complaint = survey.complaint.take().or(scan.unoffered);
        let of_runtime = match runtime {
            Ok(runtime) => runtime.obstacle(vendor).map(|why| (Check::Cdi, why)),
            Err(why) => Some((Check::Runtime, why.clone())),
        };
        let of_files = files.as_ref().err().map(|why| (Check::Toolkit, why.clone()));
        let mut findings = BTreeSet::new();
        for mut gpu in scan.gpus {
            let mut nodes = scan.control_nodes.iter().chain(&gpu.nodes);
            let missing = nodes.find(|node| !self.host.has(&node.host_path));
            let missing = missing.map(|node| {
                let path = node.host_path.display();
                (Check::Driver, format!("the host has no {path}; load the driver's modules"))
            });
            // The card keeps the last reason.
            for (check, why) in [&missing, &of_runtime, &of_files].into_iter().flatten() {
                gpu.device.fail(why.clone());
                let finding = check.told(why, "run it on the host, and mend what it reports");
                findings.extend((gpu.device.mode != Mode::Host).then_some(finding));
            }
            findings.extend(
                runtime.iter().filter(|_| vendor == Vendor::Nvidia).flat_map(Runtime::remark),
            );
            survey.gpus.push(gpu);
        }
        let device_nodes = scan.control_nodes.iter().map(Into::into).collect();
        survey.common.extend(files.map(|files| (vendor, Edits { device_nodes, ..files })));
        if let Some(labelled) = &mut survey.labelled {
            survey.labels.merge(labels);
            labelled.insert(vendor);
        }
        findings.into_iter().collect()
    }

    fn look_at_amd(&mut self) -> Result<Answer, String> {
        let facts = self.amd.read(&self.host, self.settings.vendor_labels);
        let mut scan =
            amd::scan(&self.host).map_err(|error| error.to_string())?.under(&self.settings);
        let (facts, problems) = facts.map_err(|error| error.to_string())?;
        scan.problems = problems;
        let labels = labels::amd::labels(&facts, &labels::amd::KINDS);
        Ok(Answer { scan, files: Ok(Edits::default()), labels })
    }
}

/// Holds back the cards that cannot be offered in their mode yet. Returns what the host lacks for DRA.
fn settle_modes(survey: &mut Survey, tenants: &Tenants) -> Option<Finding> {
    let (holders, mut finding) = (tenants.holders(&survey.gpus), None);
    let obstacle = survey.runtime.as_ref().and_then(Runtime::dra_obstacle);
    for (Gpu { device, .. }, holders) in survey.gpus.iter_mut().zip(holders) {
        dra::drain_first(device, holders);
        let is_open = device.mode == Mode::Dra && device.health == Health::Healthy;
        if let Some(why) = obstacle.filter(|_| is_open) {
            device.fail(why.to_owned());
            finding = Some(Check::Cdi.told(why, ""));
        }
    }
    finding
}
