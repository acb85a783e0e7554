//! NVIDIA's back end. It keeps the driver open between discoveries, and remembers the faults that it reports.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use aliquot_model::hardware::faults::{Fault, FaultLog};
use aliquot_model::{Device, DeviceId, Health, Inventory, Problem, Record, Settings, Vendor};
use anyhow::Context;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES as NO_RESOURCES;

use super::description::Card;
use super::driver::Driver;
use super::driver_files::DriverFiles;
use super::{capabilities, chroot};
use crate::backend::{Backend, Change, Conditions, Discovery, MigChange};
use crate::files::{self, STATE_DIRECTORY};
use crate::host::HostRoot;
use crate::scan::Scan;

/// Another number each time that the kernel loads the driver, as it makes this directory anew.
pub fn driver_load(host: &HostRoot) -> Option<u64> {
    fs::metadata(host.locate("/sys/module/nvidia")).ok().map(|it| it.ino())
}

pub struct Nvidia {
    configured_root: Option<PathBuf>,
    driver: Option<Driver>,
    driver_files: DriverFiles,
    faults: FaultLog,
    fault_file: PathBuf,
    /// Whether the file was there, and could not be read.
    has_lost_faults: bool,
    /// The cards that the Node last showed as healthy, with all their instances. `None` for a
    /// look that is not an agent's, and stores nothing.
    cleared: Option<BTreeSet<DeviceId>>,
    /// Whether we have let go of the driver, for the cards to be reset.
    was_reset: bool,
}

impl Nvidia {
    pub fn new(host: &HostRoot, configured_root: Option<PathBuf>) -> Self {
        let fault_file = host.locate(Path::new(STATE_DIRECTORY).join(FaultLog::NAME));
        let stored = files::if_present(fs::read_to_string(&fault_file)).ok();
        let faults = stored.and_then(|text| {
            text.map_or(Some(FaultLog::default()), |it| FaultLog::decode(&it).ok())
        });
        let (has_lost_faults, faults) = (faults.is_none(), faults.unwrap_or_default());
        let (driver, driver_files, cleared, was_reset) = Default::default();
        Self {
            configured_root,
            driver,
            driver_files,
            faults,
            fault_file,
            has_lost_faults,
            cleared,
            was_reset,
        }
    }
}

impl Backend for Nvidia {
    fn vendor(&self) -> Vendor {
        Vendor::Nvidia
    }

    fn recall(&mut self, Inventory { devices }: &Inventory) {
        let is_sound = |id: &&DeviceId| {
            devices.iter().all(|it| !it.answers_to(id) || it.health == Health::Healthy)
        };
        self.cleared = Some(devices.iter().map(|it| &it.id).filter(is_sound).cloned().collect());
    }

    fn discover(&mut self, host: &HostRoot, conditions: &Conditions) -> Result<Discovery, Problem> {
        let Conditions { settings, pause, were_missing, cut_cards } = conditions;
        // On every early return the handle is dropped, and the next look loads the driver anew.
        let open = self.driver.take();
        if let Some(label) = pause {
            // Cutting a card anew resets nothing.
            self.was_reset |= !label.contains("mig");
            let cause = format!("the GPU Operator has paused the driver's clients ({label})");
            return Err(Problem::new(cause, "wait for it to finish"));
        }
        let mut driver = open.map_or_else(|| self.open(host), Ok)?;
        let mut reading = driver.read(host).map_err(|error| error.problem())?;
        let events = driver.faults(&mut reading);
        let mut scan = driver.scan(host, &reading).under(settings);
        for card in reading.facts.cards.iter().filter(|it| it.mig_capable) {
            read_mig(host, &driver, card, &mut scan, |it| {
                settings.cutting(it).is_some() || cut_cards.contains(&it.id)
            });
        }
        if let Some(load) = driver_load(host) {
            self.faults.note_driver_load(load);
        }
        self.mark_faults(&mut scan, events, settings, were_missing);

        let driver_files = self.driver_files.find(host, driver.root(), driver.dev_root(host));
        self.driver = Some(driver);
        Ok(Discovery { scan, driver_files, facts: crate::backend::Facts::Nvidia(reading.facts) })
    }

    fn cap(&self, cgroup: &Path, device: &Device, bytes: u64) -> anyhow::Result<()> {
        Ok(self.driver.as_ref().context("the driver is down")?.cap(cgroup, &device.id, bytes)?)
    }

    fn change(&mut self, host: &HostRoot, card: &Device, change: Change) -> Result<(), Problem> {
        let Change::Mig(change) = change else {
            return Err(Problem::without_remedy("the driver cannot do that"));
        };
        // Our own watch for faults would keep the card busy, and no handle outlasts the change.
        let keeps_handles = !matches!(change, MigChange::Mode(_));
        let open = self.driver.take().filter(|_| keeps_handles);
        let driver = open.map_or_else(|| self.open(host), Ok)?;
        let outcome = driver.change_mig(&card.id, change);
        self.driver = keeps_handles.then_some(driver);
        outcome.map_err(|cause| {
            let what = match change {
                MigChange::Mode(is_on) => format!("turn MIG {}", if is_on { "on" } else { "off" }),
                MigChange::Cut(place) | MigChange::Complete(place) => format!("cut the {place}"),
                MigChange::Destroy(place) => format!("destroy the {place}"),
            };
            // The wrapper has no name for it.
            if matches!(cause, NvmlError::UnexpectedVariant(NO_RESOURCES)) {
                let cause = format!("the driver has no room to {what} on card {}", card.index.0);
                return Problem::new(cause, "check that no other program cuts the card");
            }
            let remedy = match cause {
                NvmlError::InUse => {
                    "end the process that holds it, which may be a monitor such as DCGM"
                }
                NvmlError::ResetRequired => {
                    "set the mode with `nvidia-smi -mig`, and restart the machine"
                }
                _ => "check the kernel log",
            };
            Problem::new(
                format!("the driver does not {what} on card {}: {cause}", card.index.0),
                remedy,
            )
        })
    }
}

/// Only for a card that `is_cut` accepts, as these calls are slow under load.
fn read_mig(
    host: &HostRoot,
    driver: &Driver,
    card: &Card,
    scan: &mut Scan,
    is_cut: impl Fn(&Device) -> bool,
) {
    let own = scan.gpus.iter_mut().find(|it| it.device.id == card.id && is_cut(&it.device));
    let Some(own) = own else { return };
    own.mig = Some(driver.mig_state(card).map_err(|cause| {
        Problem::new(format!("its MIG instances cannot be listed: {cause}"), "check the kernel log")
    }));
    let instances = scan.gpus.iter().filter(|it| it.device.parent() == Some(&card.id));
    for node in instances.flat_map(|it| &it.nodes) {
        if let Err(error) = capabilities::make_if_missing(host, node) {
            scan.problems.push(format!("{} was not made: {error:#}", node.host_path.display()));
        }
    }
}

impl Nvidia {
    fn open(&self, host: &HostRoot) -> Result<Driver, Problem> {
        let driver =
            Driver::open(host, self.configured_root.as_deref()).map_err(|error| error.problem())?;
        let dev_root = driver.dev_root(host);
        if !host.has(dev_root.join("dev/nvidia-uvm")) {
            // CUDA would do this at its first call, but cannot from inside a container.
            let arguments = ["-u", "-c", "0"].map(OsStr::new);
            if let Err(error) = chroot::run(host, dev_root, "nvidia-modprobe", &arguments) {
                tracing::warn!(%error, "nvidia-modprobe did not load the nvidia-uvm module");
            }
        }
        Ok(driver)
    }

    fn mark_faults(
        &mut self,
        scan: &mut Scan,
        events: Vec<Fault>,
        settings: &Settings,
        were_missing: &BTreeSet<DeviceId>,
    ) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if let Some(cleared) =
            self.cleared.as_ref().filter(|_| std::mem::take(&mut self.has_lost_faults))
        {
            let cards = scan.gpus.iter().map(|gpu| &gpu.device).filter(|it| !it.is_instance());
            cards
                .filter(|it| !cleared.contains(&it.id))
                .for_each(|it| self.faults.suspect(it.id.clone(), now));
        }
        if std::mem::take(&mut self.was_reset) {
            self.faults = FaultLog::default();
        }
        let back =
            scan.gpus.iter().map(|gpu| &gpu.device.id).filter(|id| were_missing.contains(id));
        back.for_each(|id| self.faults.note_return(id));
        self.faults.advance(events, &settings.ignored_xids, now);
        for gpu in &mut scan.gpus {
            let device = &mut gpu.device;

            let verdict = match settings.cutting(device).and(gpu.mig.as_ref()) {
                Some(_) => self.faults.verdict_on_any_part(&device.id),
                None => self.faults.verdict(device.parent().unwrap_or(&device.id), gpu.instance),
            };
            if let Some(reason) = verdict {
                device.fail(reason);
            }
        }
        // Also when nothing has changed, as the file may have been removed or damaged.
        if self.cleared.is_some()
            && let Err(error) = files::replace(&self.fault_file, self.faults.encode().as_bytes())
        {
            tracing::warn!(%error, "the cards' faults were not saved, and a restart would forget them");
        }
    }
}
