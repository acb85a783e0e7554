//! One look at everything on the host that a container's cards and the node's labels depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aliquot_devices::cdi::Edits;
use aliquot_devices::files::{STATE_DIRECTORY, replace};
use aliquot_devices::nvidia::backend::driver_load;
use aliquot_devices::scan::{Gpu, Usage, lost};
use aliquot_devices::{Backend, Change, Conditions, Discovery, HostRoot};
use aliquot_labeller::labels::{self, mig, neutral};
use aliquot_model::{
    CardUse, Check, Device, DeviceId, Finding, Inventory, LiveUsage, Mode, NodeAccount, Problem,
    Record, Settings, Uid, Vendor,
};
use anyhow::Context;

use super::hardware::Hardware;
use super::idle::IdleLog;
use super::runtime::{ProbeError, Runtime};
use super::{foreign, usage};
use crate::container::limiter::executable_directory;
use crate::container::running::Cgroups;
use crate::cutting::cutter::Cutter;
use crate::cutting::demand::Demand;
use crate::cutting::partitions;
use crate::node_pods::NodePods;

/// What a discovery is told from outside the host.
pub struct Circumstances {
    pub pause: Option<String>,
    pub settings: Result<Settings, Problem>,
    pub node_pods: Arc<NodePods>,
    /// With none it only looks, and changes no card.
    pub demand: Option<Demand>,
}

pub struct Discoverer {
    host: HostRoot,
    backends: Vec<Box<dyn Backend>>,
    cutter: Cutter,
    /// `None` for a look that is not an agent's, and stores nothing.
    idle: Option<IdleLog>,
    census: foreign::Census,
    runtime: Option<Runtime>,
    /// The last that could be read.
    settings: Settings,
    known: Inventory,
    missing: BTreeSet<DeviceId>,
    logged: Vec<String>,
}

impl Discoverer {
    pub fn new(host: &HostRoot, nvidia_driver_root: Option<PathBuf>) -> Self {
        let (census, runtime, known, missing, logged) = Default::default();
        let (backends, settings) =
            (aliquot_devices::backends(host, nvidia_driver_root), Settings::closed());
        let cutter = Cutter::new(host);
        Self {
            host: host.clone(),
            backends,
            cutter,
            idle: None,
            census,
            runtime,
            settings,
            known,
            missing,
            logged,
        }
    }

    /// Takes up what an earlier agent published, in case the driver is down now.
    pub fn recall(&mut self, published: Inventory) {
        self.backends.iter_mut().for_each(|backend| backend.recall(&published));
        self.known = published;
        let stored = self.host.attribute(Path::new(STATE_DIRECTORY).join(IdleLog::NAME));
        self.idle = Some(stored.and_then(|it| IdleLog::decode(&it).ok()).unwrap_or_default());
    }

    pub fn cap(&self, cgroup: &Path, device: &Device, bytes: u64) -> anyhow::Result<()> {
        let backend = self.backends.iter().find(|it| it.vendor() == device.vendor);
        backend.context("its vendor is unknown")?.cap(cgroup, device, bytes)
    }

    pub fn discover(
        &mut self,
        runtime: Result<Runtime, ProbeError>,
        circumstances: Circumstances,
    ) -> (Hardware, LiveUsage) {
        let Circumstances { pause, settings, node_pods, demand } = circumstances;
        let runtime = match (runtime, self.runtime.take()) {
            // No container starts while the runtime restarts, so its last answer can stand.
            (Ok(runtime), _) | (Err(ProbeError::Silent(_)), Some(runtime)) => Ok(runtime),
            (Err(ProbeError::Silent(why) | ProbeError::Unsupported(why)), _) => Err(why),
        };
        self.runtime = runtime.clone().ok();
        let mut hardware = Hardware {
            runtime: self.runtime.clone(),
            complaint: settings.map(|settings| self.settings = settings).err(),
            uncapped_namespaces: self.settings.uncapped_namespaces.clone(),
            no_burst_namespaces: self.settings.no_burst_namespaces.clone(),
            hard_compute_cap: self.settings.hard_compute_cap,
            is_noexec: executable_directory(&self.host).is_none(),
            labelled: self.settings.vendor_labels.then(BTreeSet::new),
            ..Hardware::default()
        };
        let (mut usage, mut findings, mut silent, mut remarks) =
            (BTreeMap::new(), Vec::new(), Vec::new(), Vec::new());
        for (vendor, answer) in self.ask_backends(pause.as_deref(), demand.as_ref(), &node_pods) {
            match answer {
                Ok(mut found) => {
                    usage.append(&mut found.scan.usage);
                    remarks.extend(found.scan.problems.iter().map(|it| format!("{vendor}: {it}")));
                    if found.scan.has_silent_card {
                        silent.extend(self.unseen(vendor, &found.scan.gpus, &lost()));
                    }
                    findings.extend(self.record(&mut hardware, vendor, found, &runtime));
                    if vendor == Vendor::Nvidia {
                        self.offer_slices(&mut hardware, &node_pods, &mut usage);
                    }
                }
                // The cards stay listed and labelled, so that nothing blinks while a driver loads.
                Err(why) if self.host.has_card_of(vendor) => {
                    hardware.gpus.extend(self.unseen(vendor, &[], &why));
                    // A server's own display adapter is often AMD's, and needs no driver of ours.
                    let is_unsure = vendor == Vendor::Amd && self.known.of(vendor).next().is_none();
                    let finding = Check::Driver
                        .found(&why, "check the kernel log")
                        .only_warning_if(is_unsure);
                    findings.extend(self.host.has_gpu_of(vendor).then_some(finding));
                    remarks.push(format!("{vendor}: {why}"));
                }
                Err(_) => {}
            }
        }
        hardware.labels.merge(neutral::labels(hardware.gpus.iter().map(|gpu| &gpu.device)));
        let account = node_pods.account(&hardware, Vec::new());
        let devices = hardware.gpus.iter_mut().map(|gpu| &mut gpu.device);
        self.census.take(&self.host, devices, &usage, (&node_pods, &account), &self.known);
        hardware.cut.fold_usage(&mut usage);
        for problem in hardware.cut.failures.iter().map(|it| &it.problem) {
            remarks.push(problem.to_string());
            findings.push(Check::Card.found(problem, "").only_warning_if(true));
        }
        hardware.gpus.extend(silent);
        hardware.gpus.sort_by_key(|gpu| (gpu.device.vendor, gpu.device.index));

        remarks.extend(hardware.labels.notes.iter().cloned());
        remarks.iter().filter(|it| !self.logged.contains(it)).for_each(|it| tracing::warn!("{it}"));
        (self.known, self.logged) = (hardware.inventory(), remarks);
        let complaint = hardware.complaint.iter();
        findings.extend(
            complaint.map(|it| Check::Settings.found(it, "correct the chart's `gpus` values")),
        );
        let cgroups = |pid| Cgroups::of(&self.host, pid);
        let attribute = |(id, usage)| (id, usage::attribute(&usage, &node_pods.pods, cgroups));
        let mut cards: BTreeMap<_, _> = usage.into_iter().map(attribute).collect();
        for (cut, gpu) in hardware.cut.devices() {
            cards.entry(cut.card.clone()).or_default().instances.push((
                cut.pod.clone(),
                cut.place.start,
                gpu.device.id.clone(),
            ));
        }
        let idle = self.time_idleness(&cards, (&node_pods, &account));
        (hardware, LiveUsage { cards, findings, idle, ..LiveUsage::default() })
    }

    fn time_idleness(
        &mut self,
        cards: &BTreeMap<DeviceId, CardUse>,
        holders: (&NodePods, &NodeAccount),
    ) -> BTreeMap<Uid, BTreeMap<String, u64>> {
        let Some(log) = self.idle.as_mut().filter(|_| !cards.is_empty()) else {
            return BTreeMap::new();
        };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let (idle, file) =
            (log.advance(now, cards, holders), Path::new(STATE_DIRECTORY).join(IdleLog::NAME));
        // Without it a restart only starts the clocks again.
        _ = replace(&self.host.locate(file), log.encode().as_bytes());
        idle
    }

    /// Each looks, has its cards changed as is due, and then looks again.
    fn ask_backends(
        &mut self,
        pause: Option<&str>,
        demand: Option<&Demand>,
        node_pods: &NodePods,
    ) -> Vec<(Vendor, Result<Discovery, Problem>)> {
        let were_missing = &std::mem::take(&mut self.missing);
        let Self { host, backends, cutter, settings, .. } = self;
        if let Some(load) = driver_load(host) {
            cutter.note_driver_load(load);
        }
        // The record may be lost.
        let mut cut_cards = cutter.cut_cards();
        cut_cards.extend(node_pods.places().into_iter().map(|(card, _)| card));
        let conditions = Conditions { settings, pause, were_missing, cut_cards: &cut_cards };
        let ask = |backend: &mut Box<dyn Backend>| {
            let (found, mut refusal) = (backend.discover(host, &conditions)?, None);
            let has_acted = demand.is_some_and(|demand| match backend.vendor() {
                Vendor::Nvidia => {
                    cutter.act(&found.scan.gpus, (settings, demand), |card, change| {
                        backend.change(host, card, Change::Mig(change))
                    })
                }
                Vendor::Amd => {
                    let due = partitions::due(&found.scan, settings, demand);
                    for (card, mode) in &due {
                        refusal = backend
                            .change(host, card, Change::Partitions(*mode))
                            .err()
                            .or(refusal.take());
                    }
                    !due.is_empty()
                }
            });
            let mut found = if has_acted { backend.discover(host, &conditions)? } else { found };
            let complaint = partitions::drain(&mut found.scan.gpus, settings);
            found.scan.unoffered = found.scan.unoffered.or(refusal).or(complaint);
            Ok(found)
        };
        let vendors: Vec<_> = backends.iter().map(|it| it.vendor()).collect();
        vendors.into_iter().zip(backends.iter_mut().map(ask)).collect()
    }

    fn offer_slices(
        &self,
        hardware: &mut Hardware,
        node_pods: &NodePods,
        usage: &mut BTreeMap<DeviceId, Usage>,
    ) {
        let (cut, complaint) =
            self.cutter.offer(&mut hardware.gpus, &self.settings, &node_pods.places());
        (hardware.cut, hardware.complaint) = (cut, hardware.complaint.take().or(complaint));
        // The driver has no figure for a card with MIG on, and its last one must not stand.
        for card in hardware.gpus.iter().filter(|it| it.mig.is_some()) {
            usage.entry(card.device.id.clone()).or_default();
        }
        if hardware.labelled.is_some() {
            let existing = std::mem::replace(&mut hardware.labels, mig::profiles(&hardware.gpus));
            hardware.labels.merge(existing);
        }
        hardware.labels.merge(mig::slices(&hardware.gpus));
    }

    /// The devices that were known and are not among `seen`, marked with `problem`.
    fn unseen(&mut self, vendor: Vendor, seen: &[Gpu], problem: &Problem) -> Vec<Gpu> {
        let is_unseen = |device: &&Device| seen.iter().all(|gpu| gpu.device.id != device.id);
        let mark = |device: &Device| {
            let mut device = device.clone();
            self.missing.insert(device.id.clone());
            device.fail(problem.clone());
            Gpu::new(device, Vec::new())
        };
        self.known.of(vendor).filter(is_unseen).map(mark).collect()
    }

    /// Returns what is wrong with the way from the vendor's cards to a container.
    fn record(
        &self,
        hardware: &mut Hardware,
        vendor: Vendor,
        Discovery { scan, driver_files, facts }: Discovery,
        runtime: &Result<Runtime, Problem>,
    ) -> BTreeSet<Finding> {
        hardware.complaint = hardware.complaint.take().or(scan.unoffered);
        let of_runtime = match runtime {
            Ok(runtime) => runtime.obstacle(vendor).map(|why| (Check::Cdi, why)),
            Err(why) => Some((Check::Runtime, why.clone())),
        };
        let of_files = driver_files.as_ref().err().map(|why| (Check::Toolkit, why.clone()));
        let mut findings = BTreeSet::new();
        for mut gpu in scan.gpus {
            let mut nodes = scan.control_nodes.iter().chain(&gpu.nodes);
            let missing = nodes.find(|node| !self.host.has(&node.host_path)).map(|node| {
                let cause = format!("the host has no {}", node.host_path.display());
                (Check::Driver, Problem::new(cause, "load the driver's modules"))
            });
            // The card keeps the last reason.
            for (check, why) in [&missing, &of_runtime, &of_files].into_iter().flatten() {
                gpu.device.fail(why.clone());
                let finding = check.found(why, "run it on the host, and mend what it reports");
                findings.extend((gpu.device.mode != Mode::Host).then_some(finding));
            }
            findings.extend(
                runtime.iter().filter(|_| vendor == Vendor::Nvidia).flat_map(Runtime::remark),
            );
            hardware.gpus.push(gpu);
        }
        let device_nodes = scan.control_nodes.iter().map(Into::into).collect();
        hardware.common.extend(driver_files.map(|files| (vendor, Edits { device_nodes, ..files })));
        if let Some(labelled) = &mut hardware.labelled {
            hardware.labels.merge(labels::of_vendor(&facts, self.settings.mig_strategy));
            labelled.insert(vendor);
        }
        findings
    }
}
