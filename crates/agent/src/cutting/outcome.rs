//! What the rest of the agent sees of the cards that it cuts. An instance of ours is its pod's
//! alone, so it is no device of the inventory.

use std::collections::BTreeMap;

use aliquot_devices::MigChange;
use aliquot_devices::scan::{Gpu, Usage};
use aliquot_model::hardware::cuts::Cut;
use aliquot_model::hardware::mig::MigState;
use aliquot_model::{DeviceId, Mode, Place, Problem, Settings, Uid};

use super::cutter::{Cutter, Failure};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// Each that is recorded, with its device once that exists.
    pub instances: Vec<(Cut, Option<Gpu>)>,
    pub failures: Vec<Failure>,
}

impl Outcome {
    pub fn instance(&self, pod: &Uid, card: &DeviceId, place: Place) -> Option<&Gpu> {
        let mut all = self.instances.iter();
        all.find(|(it, _)| (&it.pod, &it.card, it.place) == (pod, card, place))?.1.as_ref()
    }

    pub fn devices(&self) -> impl Iterator<Item = (&Cut, &Gpu)> {
        self.instances.iter().filter_map(|(cut, gpu)| Some((cut, gpu.as_ref()?)))
    }

    /// Why the card is not ready for an instance at `place`, or with `None` for a share.
    pub fn obstacle(&self, card: &DeviceId, place: Option<Place>) -> Option<&Problem> {
        let is_in_the_way = |it: &&Failure| match it.change {
            _ if it.card != *card => false,
            MigChange::Mode(_) => true,
            MigChange::Cut(at) | MigChange::Complete(at) | MigChange::Destroy(at) => {
                place.is_none_or(|it| it.overlaps(at))
            }
        };
        self.failures.iter().find(is_in_the_way).map(|it| &it.problem)
    }

    /// Counts what is used of each instance as used of its card.
    pub fn fold_usage(&self, usage: &mut BTreeMap<DeviceId, Usage>) {
        for (cut, gpu) in self.devices() {
            let Usage { used, processes, .. } = usage.remove(&gpu.device.id).unwrap_or_default();
            let card = usage.entry(cut.card.clone()).or_default();
            card.used = card.used.saturating_add(used);
            card.processes.extend(processes);
        }
    }
}

impl Cutter {
    /// Takes our instances out of `gpus`, and offers their cards as the settings ask, or says why not.
    /// `assigned` are the places that pods have been given.
    pub fn offer(
        &self,
        gpus: &mut Vec<Gpu>,
        settings: &Settings,
        assigned: &[(DeviceId, Place)],
    ) -> (Outcome, Option<Problem>) {
        let (mut outcome, mut complaint) =
            (Outcome { failures: self.failures.clone(), ..Outcome::default() }, None);
        let cards: Vec<_> = gpus.iter().map(|it| (it.device.id.clone(), it.mig.clone())).collect();
        for (id, mig) in cards {
            let mig = match mig.transpose() {
                Ok(mig) => mig,
                // Which of its instances are ours is then unknown.
                Err(problem) => {
                    let parts = gpus.iter_mut().filter(|it| it.device.answers_to(&id));
                    parts.for_each(|it| it.device.fail(problem.clone()));
                    continue;
                }
            };
            let taken =
                mig.as_ref().map(|mig| self.sort_out((&id, mig), gpus, assigned, &mut outcome));
            let Some(Gpu { device, .. }) = gpus.iter_mut().find(|it| it.device.id == id) else {
                continue;
            };
            let is_on = mig.as_ref().is_some_and(|it| it.is_on);
            let refusal = self.refusing.get(&id).map(|(_, problem)| problem.clone());
            // It can still be shared.
            if refusal.is_some() && !is_on && settings.cutting(device) != Some(Mode::Mig) {
                complaint = complaint.or(refusal);
                continue;
            }
            let taken = taken.unwrap_or_default();
            complaint = complaint.or(settings.offer_slices(device, mig.as_ref(), taken));
            refusal.into_iter().for_each(|it| device.fail(it));
            if self.has_failed(&id, MigChange::Mode(false)) && device.mode == Mode::Auto {
                device.mode = Mode::Mig;
            }
        }
        (outcome, complaint)
    }

    fn has_failed(&self, card: &DeviceId, change: MigChange) -> bool {
        self.failures.iter().any(|it| (&it.card, it.change) == (card, change))
    }

    /// Returns the places that no pod will give back.
    fn sort_out(
        &self,
        (card, mig): (&DeviceId, &MigState),
        gpus: &mut Vec<Gpu>,
        assigned: &[(DeviceId, Place)],
        outcome: &mut Outcome,
    ) -> Vec<Place> {
        let own = || self.record.instances.iter().filter(|it| it.card == *card);
        let position = |gpus: &[Gpu], place: Place| {
            let id = mig.instances.iter().find(|(it, _)| *it == place)?.1.as_ref()?;
            gpus.iter().position(|it| it.device.id == *id)
        };
        for cut in own() {
            outcome
                .instances
                .push((cut.clone(), position(gpus, cut.place).map(|at| gpus.remove(at))));
        }
        // With its record lost it may be that pod's, so nobody else gets it.
        for (_, place) in assigned.iter().filter(|(it, _)| it == card) {
            if let Some(device) = position(gpus, *place).map(|at| &mut gpus[at].device) {
                (device.mode, device.slots, device.claims) = (Mode::Host, 0, 0);
                device.unoffered = Some("a pod has been given its place".to_owned());
            }
        }
        let is_stuck = |place| self.has_failed(card, MigChange::Destroy(place));
        let places = mig.instances.iter().map(|(place, _)| *place);
        places.filter(|place| own().all(|it| it.place != *place) || is_stuck(*place)).collect()
    }
}
