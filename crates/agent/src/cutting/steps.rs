//! The next thing to do to one card. Each follows from what the driver lists and what is recorded,
//! so it does not matter where an earlier agent stopped.

use aliquot_devices::MigChange;
use aliquot_model::hardware::cuts::Cut;
use aliquot_model::hardware::mig::MigState;
use aliquot_model::{DeviceId, Mode, Place};

use super::demand::Demand;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Record(Cut),
    Forget(Cut),
    Change(MigChange),
}

pub struct Card<'a> {
    pub id: &'a DeviceId,
    /// `Mig` or `Auto`. With none, only what is left of earlier cuts is cleared away.
    pub rule: Option<Mode>,
    pub mig: MigState,
    /// What has been done or tried in this look. Nothing is tried twice.
    pub tried: Vec<Step>,
}

impl Card<'_> {
    pub fn next_step(&self, recorded: &[Cut], demand: &Demand) -> Option<Step> {
        let is_here = |it: &&Cut| it.card == *self.id;
        let own: Vec<_> = recorded.iter().filter(is_here).collect();
        let wanted = demand.wanted.iter().filter(is_here);
        let clear_away = |cut: &&Cut| match self.instance(cut.place) {
            Some(_) => Step::Change(MigChange::Destroy(cut.place)),
            None => Step::Forget(Cut::clone(cut)),
        };
        let clearing = own.iter().filter(|it| demand.ended.contains(&it.pod)).map(clear_away);
        let mode = self.mode_change(wanted.clone().next().is_some(), demand);
        let cutting = wanted.filter_map(|cut| self.toward(cut, &own, demand));
        clearing.chain(mode).chain(cutting).find(|step| !self.tried.contains(step))
    }

    fn instance(&self, place: Place) -> Option<&Option<DeviceId>> {
        self.mig.instances.iter().find(|(it, _)| *it == place).map(|(_, id)| id)
    }

    fn mode_change(&self, is_wanted: bool, demand: &Demand) -> Option<Step> {
        let MigState { is_on, needs_reset, instances, .. } = &self.mig;
        let wants_on = is_wanted || self.rule? == Mode::Mig && !demand.uncut.contains(self.id);
        let can_change = self.rule.is_some() && !needs_reset && instances.is_empty();
        (wants_on != *is_on && can_change).then_some(Step::Change(MigChange::Mode(wants_on)))
    }

    fn toward(&self, cut: &Cut, own: &[&Cut], demand: &Demand) -> Option<Step> {
        let is_recorded = own.contains(&cut);
        let is_in_the_way = |it: &&Cut| *it != cut && it.place.overlaps(cut.place);
        match self.instance(cut.place) {
            _ if own.iter().any(is_in_the_way) => None,
            Some(None) if is_recorded => Some(Step::Change(MigChange::Complete(cut.place))),
            Some(Some(id)) if !is_recorded => {
                let has_it = demand.unrecorded.contains(&(cut.pod.clone(), id.clone()));
                has_it.then(|| Step::Record(cut.clone()))
            }
            Some(_) => None,
            None if !self.mig.is_on || self.rule.is_none() => None,
            None if self.mig.instances.iter().any(|(it, _)| it.overlaps(cut.place)) => None,
            None if is_recorded => Some(Step::Change(MigChange::Cut(cut.place))),
            None => Some(Step::Record(cut.clone())),
        }
    }

    /// Takes a change that has succeeded into account, with no new look at the driver.
    pub fn note(&mut self, change: MigChange) {
        match change {
            MigChange::Mode(is_on) => self.mig.is_on = is_on,
            MigChange::Cut(place) => self.mig.instances.push((place, None)),
            MigChange::Complete(_) => {}
            MigChange::Destroy(place) => self.mig.instances.retain(|(it, _)| *it != place),
        }
    }
}
