//! Makes the steps, and keeps the record of what is ours.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aliquot_devices::files::{LASTING_DIRECTORY, if_present, replace};
use aliquot_devices::scan::Gpu;
use aliquot_devices::{HostRoot, MigChange};
use aliquot_model::hardware::cuts::{Cut, Cuts};
use aliquot_model::{Device, DeviceId, MigStrategy, Problem, Record, Settings};

use super::demand::Demand;
use super::steps::{Card, Step};

/// Or the next pod would be sent to the same card as soon as the last had been deleted.
const REFUSAL_LIFE: Duration = Duration::from_secs(300);

/// A change that the driver has refused in the last look, or that could not be recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub card: DeviceId,
    pub change: MigChange,
    pub problem: Problem,
}

pub struct Cutter {
    file: PathBuf,
    pub(super) record: Cuts,
    pub(super) failures: Vec<Failure>,
    /// The cards that have lately refused an instance, with when and why.
    pub(super) refusing: BTreeMap<DeviceId, (Instant, Problem)>,
}

impl Cutter {
    /// With a record that cannot be read, it takes for its own only what its pods' containers have.
    pub fn new(host: &HostRoot) -> Self {
        let file = host.locate(Path::new(LASTING_DIRECTORY).join(Cuts::NAME));
        let boot = host.attribute("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let read = || {
            anyhow::Ok(
                if_present(fs::read_to_string(&file))?.map(|it| Cuts::decode(&it)).transpose()?,
            )
        };
        let stored = read().inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten();
        let record =
            stored.filter(|it| it.boot == boot).unwrap_or(Cuts { boot, ..Cuts::default() });
        Self { file, record, failures: Vec::new(), refusing: BTreeMap::new() }
    }

    pub fn note_driver_load(&mut self, load: u64) {
        self.record.note_driver_load(load);
    }

    pub fn cut_cards(&self) -> BTreeSet<DeviceId> {
        self.record.instances.iter().map(|it| it.card.clone()).collect()
    }

    /// Returns whether any card may have changed.
    pub fn act(
        &mut self,
        gpus: &[Gpu],
        (settings, demand): (&Settings, &Demand),
        mut change: impl FnMut(&Device, MigChange) -> Result<(), Problem>,
    ) -> bool {
        let mut has_acted = false;
        self.failures.clear();
        self.refusing.retain(|_, (since, _)| since.elapsed() < REFUSAL_LIFE);
        for (device, mig) in gpus.iter().filter_map(|it| Some((&it.device, it.mig.clone()?.ok()?)))
        {
            let rule =
                settings.cutting(device).filter(|_| settings.mig_strategy == MigStrategy::Mixed);
            let mut card = Card { id: &device.id, rule, mig, tried: Vec::new() };
            while let Some(step) = card.next_step(&self.record.instances, demand) {
                card.tried.push(step.clone());
                match step {
                    Step::Record(cut) => self.add(cut),
                    Step::Forget(cut) => self.record.instances.retain(|it| *it != cut),
                    Step::Change(step) => {
                        has_acted = true;
                        match change(device, step) {
                            Ok(()) => {
                                card.note(step);
                                self.refusing.retain(|id, _| id != card.id || !step.adds());
                            }
                            Err(problem) => self.fail(&device.id, step, problem),
                        }
                    }
                }
            }
        }
        for Failure { card, problem, .. } in self.failures.iter().filter(|it| it.change.adds()) {
            self.refusing.insert(card.clone(), (Instant::now(), problem.clone()));
        }
        // Also when nothing has changed, as the file may have been removed or damaged.
        if (!self.record.instances.is_empty() || self.file.exists())
            && let Err(error) = self.save()
        {
            tracing::warn!("{error}");
        }
        has_acted
    }

    fn add(&mut self, cut: Cut) {
        self.record.instances.push(cut.clone());
        if let Err(problem) = self.save() {
            self.fail(&cut.card, MigChange::Cut(cut.place), problem);
        }
    }

    fn fail(&mut self, card: &DeviceId, change: MigChange, problem: Problem) {
        // Someone else may have been quicker to that place, and what is there is then not ours.
        self.record.instances.retain(|it| (&it.card, MigChange::Cut(it.place)) != (card, change));
        self.failures.push(Failure { card: card.clone(), change, problem });
    }

    fn save(&self) -> Result<(), Problem> {
        replace(&self.file, self.record.encode().as_bytes()).map_err(|cause| {
            let cause = format!("{LASTING_DIRECTORY}/{} cannot be written: {cause}", Cuts::NAME);
            Problem::new(cause, "make room on the node's disk")
        })
    }
}
