//! The caps of a container that is being resized. One rises only into room that is really there, and
//! falls only to what the container keeps within, so that no allocation fails for it.

use aliquot_model::Grant;
use aliquot_usage::{CardLimit, Limits};

use super::admission::Admission;
use crate::kubelet::checkpoint::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holdup {
    NoRoom,
    UsesMore,
    /// It is yet to be read what it uses.
    Unknown,
}

/// Leaves in `limits`, which are the new ones, what cannot change yet, and returns why.
pub fn hold_back(
    limits: &mut Limits,
    (entry, grants): (&Entry, &[Grant]),
    admission: &Admission,
) -> Option<Holdup> {
    let (before, account) = (admission.given.get(&entry.token)?, admission.account);
    let own = &account.holder(&entry.pod)?.allocation;
    let overbooked = admission.card_in_the_way(own, Some(&entry.pod));
    let mut holdup = None;
    for ((new, old), Grant { share, .. }) in limits.cards.iter_mut().zip(&before.cards).zip(grants)
    {
        let CardLimit { memory_mib, compute_thousandths, .. } = *old;
        let grows = new.memory_mib > memory_mib || new.compute_thousandths > compute_thousandths;
        if grows && overbooked.is_some() {
            new.memory_mib = new.memory_mib.min(memory_mib);
            new.compute_thousandths = new.compute_thousandths.min(compute_thousandths);
            holdup = Some(Holdup::NoRoom);
        }
        let is_shrinking = share.cap().memory < share.memory;
        let used = admission.used.get(&(entry.token.clone(), new.id.clone()));
        if is_shrinking && used.is_none_or(|it| it.0 > new.memory_mib) {
            new.memory_mib = new.memory_mib.max(memory_mib);
            holdup = holdup.or(Some(used.map_or(Holdup::Unknown, |_| Holdup::UsesMore)));
        }
    }
    holdup
}
