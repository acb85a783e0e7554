//! Gives running pods the sizes that they ask for.
//!
//! It takes two writes of the assignment. The first books the larger of the old and the new size,
//! and the second, once the agent holds the containers to the new one, books only that. Each names
//! the pod's version, so it lands on what it was worked out from or not at all.

use std::time::Instant;

use aliquot_cluster::elastic::{Resize, ResizeState, ResizeStatus};
use aliquot_cluster::object::among_strangers;
use aliquot_cluster::pod_state::PodMeta;
use aliquot_model::{Amounts, Assignment, Holder, ResizeProgress, Uid, Wish};
use aliquot_placement::resize::{self, Lack};
use itertools::Itertools;

use super::reservation::REST;
use super::store::{ResizeWrite, SchedulerState};

/// What is to be written, and what the pod is to be told.
type Verdict = (Option<Assignment>, ResizeState, String);

fn holder(resize: &Resize, assignment: &Assignment) -> Holder {
    let containers = resize.containers.iter().map(|(name, role)| (name.as_str(), *role));
    Holder::pod(assignment, containers, &resize.request)
}

impl SchedulerState {
    /// Whether news of a pod is older than a resize that is known or may yet land. It would book too little.
    pub(super) fn is_behind_a_resize(&self, PodMeta { pod, resize, .. }: &PodMeta) -> bool {
        let known = self.holders.get(&pod.uid).and_then(|it| it.resize.as_ref());
        let (version, revision) =
            resize.as_ref().map_or((u64::MAX, 0), |it| (it.version, it.assignment.revision()));
        known.is_some_and(|it| revision < it.assignment.revision())
            || self
                .resizes
                .get(&pod.uid)
                .is_some_and(|it| it.as_ref().is_some_and(|(write, _)| version <= write.version))
    }

    pub(super) fn tend_resizes(&mut self, now: Instant) -> Vec<ResizeWrite> {
        let mut due = Vec::new();
        for uid in self.resizes.keys().cloned().collect_vec() {
            let unseen = self.resizes.get(&uid).cloned().flatten();
            if unseen.as_ref().is_some_and(|(_, again)| *again > now) {
                continue;
            }
            let write = unseen.map(|(write, _)| write).or_else(|| self.next_write(&uid));
            self.resizes.insert(uid, write.clone().map(|it| (it, now + REST)));
            due.extend(write);
        }
        due
    }

    /// Growth is booked here, before it is written.
    fn next_write(&mut self, uid: &Uid) -> Option<ResizeWrite> {
        let meta = self.holders.get(uid).filter(|it| !it.is_leaving)?;
        let (resize, node) = (meta.resize.as_deref()?, self.cluster.holder(uid)?.0.to_owned());
        let (assignment, state, reason) = self.judge_resize(meta, resize, &node)?;
        let status = ResizeStatus { asked: resize.asked.clone(), state, reason };
        if assignment.is_none() && resize.status.as_ref() == Some(&status) {
            return None;
        }
        let grown =
            assignment.as_ref().filter(|it| it.is_being_resized()).map(|it| holder(resize, it));
        let write =
            ResizeWrite { pod: meta.pod.clone(), version: resize.version, assignment, status };
        grown.into_iter().for_each(|it| drop(self.cluster.hold(uid, &node, it)));
        Some(write)
    }

    /// `None` while there is nothing to say.
    fn judge_resize(&self, meta: &PodMeta, resize: &Resize, node: &str) -> Option<Verdict> {
        let (uid, now) = (&meta.pod.uid, &resize.assignment);
        let progress = self.reports.get(node).and_then(|it| it.resizes.get(uid));
        let progress = progress.filter(|it| it.revision == now.revision());
        let begun = resize.asked.parse::<Wish>().and_then(|wish| {
            let account = self.cluster.node(node).ok_or("its node is gone")?;
            let next = resize::begin(now, &wish, account).map_err(|it| it.to_string())?;
            let why_fixed =
                |name| Some(format!("container {name:?} {}", progress?.fixed.get(name)?));
            wish.changes(now).find_map(why_fixed).map_or(Ok(next), Err)
        });
        // An earlier resize is finished even if the next cannot begin.
        let finished = progress
            .filter(|it| it.is_applied && now.is_being_resized())
            .map(|_| resize::finish(now));
        Some(match begun {
            Err(why) => (finished, ResizeState::Refused, why),
            Ok(next) if next != *now => {
                match resize::has_room(&self.cluster, uid, &holder(resize, &next)) {
                    Err(lack @ Lack::Card) => {
                        (finished, ResizeState::Refused, self.spell_lack(lack, meta))
                    }
                    Err(lack) => (finished, ResizeState::Deferred, self.spell_lack(lack, meta)),
                    Ok(()) => (
                        Some(next).filter(|_| progress.is_some()),
                        ResizeState::Applying,
                        String::new(),
                    ),
                }
            }
            Ok(_) if finished.is_none() && now.is_being_resized() => match progress {
                Some(ResizeProgress { obstacle: Some(why), .. }) => {
                    (None, ResizeState::Deferred, why.clone())
                }
                _ => (None, ResizeState::Applying, String::new()),
            },
            Ok(_) if finished.is_none() && resize.asked.is_empty() => return None,
            Ok(_) => (finished, ResizeState::Done, spell_sizes(now)),
        })
    }

    /// The names of other tenants' pods are not this one's to know.
    fn spell_lack(&self, lack: Lack, own: &PodMeta) -> String {
        let (Amounts { memory, compute }, holders) = match lack {
            Lack::Room { most, holders } => (most, holders),
            Lack::Card => return "the pod's containers together would have more than their card; shrink another first".to_owned(),
            Lack::Quota(excess) => return format!("{excess} more"),
            Lack::Node => {
                return "its node takes no more bookings on its card now; see `aliquot doctor`"
                    .to_owned();
            }
        };
        let pods = holders.iter().filter_map(|uid| self.meta(uid)).map(|it| &it.pod);
        let named = pods.filter(|it| it.namespace == own.pod.namespace).map(|it| it.name.clone());
        format!(
            "its card has room for at most {memory} and {compute} for the pod, as the rest is held by {}",
            among_strangers(named, holders.len())
                .unwrap_or("processes that Aliquot did not place".to_owned())
        )
    }
}

fn spell_sizes(assignment: &Assignment) -> String {
    let sizes = assignment.containers.iter().filter_map(|(name, grants)| {
        let Amounts { memory, compute } = grants.first()?.share.cap();
        Some(format!("container {name:?} has {memory} and {compute} of the compute"))
    });
    sizes.collect_vec().join("; ")
}
