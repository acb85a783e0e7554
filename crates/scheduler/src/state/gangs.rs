//! Who is in which gang, how many of them must start together, and what is done with half a gang.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_cluster::gang::GroupKind;
use aliquot_cluster::pod_state::{PodMeta, PodRef};
use aliquot_model::Uid;

use super::gang::{Gang, GangKey, Lookup, Phase};
use super::reservation::{REPRIEVE, Stage};
use super::room::deserts;
use super::store::SchedulerState;

/// How long a gang's members take to be created, as a rule.
const SETTLING: Duration = Duration::from_secs(5);
/// How far apart the members of one run may have been created.
const ONE_RUN_SECONDS: i64 = 300;
/// How soon a group is read again, while its gang waits and while it is not to be had.
const READ_PERIOD: Duration = Duration::from_secs(30);
const MISSING_PERIOD: Duration = Duration::from_secs(2);
/// How long part of a gang may hold GPUs, while the rest finds no room.
pub(super) const HALF_GANG_LIFE: Duration = Duration::from_secs(60);

/// What to read in one namespace.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct GangQuery {
    pub namespace: String,
    pub kinds: BTreeSet<GroupKind>,
    /// Whether to look for members that have succeeded, which the watch leaves out.
    pub finished: bool,
}

#[derive(Debug, Default)]
pub struct GangFacts {
    /// The size of each group, for the kinds that the cluster has.
    pub sizes: BTreeMap<GroupKind, BTreeMap<String, usize>>,
    /// The members that have succeeded.
    pub finished: Vec<PodMeta>,
}

/// Where a gang stands.
pub(super) struct Census {
    pub size: usize,
    /// How many more members must be bound, before it is of any use.
    pub needed: usize,
    /// Those that are ours to place.
    pub waiting: Vec<Uid>,
    /// Whether a member holds GPUs, though the gang needs more members.
    pub is_half: bool,
}

impl SchedulerState {
    /// Brings the gangs up to date with what is now known of one pod.
    pub(super) fn refile(&mut self, uid: &Uid) {
        let is_bound = self.holders.contains_key(uid) || self.unassigned_pods.contains_key(uid);
        let is_gated = self.waiters.get(uid).is_some_and(|it| it.pending.is_gated);
        let meta = self.meta(uid).filter(|_| !is_gated);
        let joined =
            meta.and_then(|it| Some((it.pod.namespace.clone(), it.gang.as_deref()?.clone())));
        let joined = joined.map(|(namespace, it)| (GangKey::new((namespace, it.name)), it.size));
        if let Some(left) = self
            .gangs
            .of
            .get(uid)
            .filter(|old| joined.as_ref().is_none_or(|it| it.0 != **old))
            .cloned()
        {
            self.leave(uid, &left);
        }
        let Some((key, size)) = joined else { return };
        self.gangs.of.insert(uid.clone(), key.clone());
        let gang = self.gangs.all.entry(key.clone()).or_default();
        if is_bound {
            gang.unbound.remove(uid);
            // Only now can the gang be evicted as a whole.
            self.roomier.has_more_victims |= gang.bound.insert(uid.clone(), size).is_none();
            gang.round
                .iter_mut()
                .filter(|it| it.members.contains(uid))
                .for_each(|it| _ = it.arrived.insert(uid.clone()));
        } else if gang.unbound.insert(uid.clone(), size.clone()) != Some(size) {
            gang.searched_at = None;
            self.gangs.urgent.insert(key);
        }
    }

    fn leave(&mut self, uid: &Uid, key: &GangKey) {
        if self.gangs.round_of(uid).is_some_and(|it| it.phase != Phase::Binding) {
            self.dissolve(key);
        }
        self.gangs.of.remove(uid);
        let Some(gang) = self.gangs.all.get_mut(key) else { return };
        self.roomier.has_more_victims |= gang.bound.remove(uid).is_some();
        gang.unbound.remove(uid);
        gang.is_due = true;
        if gang.bound.is_empty() && gang.unbound.is_empty() {
            self.gangs.all.remove(key);
        }
    }

    pub(super) fn census(&self, gang: &Gang) -> Result<Census, String> {
        let is_ours = |uid: &&Uid| {
            self.waiters
                .get(*uid)
                .is_some_and(|it| !it.pending.is_foreign && it.stage() != Some(&Stage::Sent))
        };
        let waiting: Vec<_> = gang.unbound.keys().filter(is_ours).cloned().collect();
        let staying =
            || gang.bound.keys().filter(|uid| self.meta(uid).is_some_and(|it| !it.is_leaving));
        let (size, placed) = (gang.size()?, staying().count() + gang.unbound.len() - waiting.len());
        let mut needed = if size > 1 { size.saturating_sub(placed) } else { 0 };
        // The last pods of a Job, and those that it retries, will never be a full gang again.
        if gang.has_finished_member == Some(true) && (placed > 0 || waiting.len() < needed) {
            needed = 0;
        }
        let is_half = needed > 0 && staying().any(|uid| self.cluster.holds(uid));
        Ok(Census { size, needed, waiting, is_half })
    }

    /// The gang of a waiting pod, unless the pod may start by itself.
    pub(super) fn gang_awaited_by(&self, uid: &Uid) -> Option<GangKey> {
        let (key, gang) = self.gangs.of.get(uid).zip(self.gangs.of(uid))?;
        let waiter = self.waiters.get(uid).filter(|_| gang.unbound.contains_key(uid))?;
        let is_awaited = match &gang.round {
            _ if waiter.pending.is_foreign || waiter.stage() == Some(&Stage::Sent) => false,
            Some(round) => round.phase != Phase::Binding || round.members.contains(uid),
            None => !self.census(gang).is_ok_and(|it| it.needed == 0),
        };
        is_awaited.then(|| key.clone())
    }

    /// The members to find room for, or why it is too early for that.
    pub(super) fn quorum(&self, key: &GangKey) -> Result<(Vec<Uid>, usize), String> {
        let gang = self.gangs.all.get(key).ok_or("it has no member")?;
        let Census { size, needed, mut waiting, .. } = self.census(gang)?;
        // The number that exists is left out, as each new member would change the others' reason.
        if waiting.len() < needed {
            return Err(format!("not all of its {size} members exist yet"));
        }
        let is_unheard = |uid: &Uid| self.waiters.get(uid).is_some_and(|it| it.is_unheard);
        waiting.sort_by_key(|uid| (is_unheard(uid), self.meta(uid).map(deserts)));
        match waiting.iter().take(needed).find(|uid| is_unheard(uid)).and_then(|uid| self.meta(uid))
        {
            Some(it) => Err(format!(
                "kube-scheduler has no node for its member {}; see that pod's events",
                it.pod.name
            )),
            None => Ok((waiting, needed)),
        }
    }

    /// The pods for which room must be found together with this one. `None` while that is too early.
    pub(super) fn group_of(&self, uid: &Uid) -> Option<Vec<Uid>> {
        let Some(key) = self.gang_awaited_by(uid) else { return Some(vec![uid.clone()]) };
        let (mut members, needed) = self.quorum(&key).ok()?;
        members.truncate(needed);
        self.gangs.all.get(&key)?.round.is_none().then_some(members)
    }

    /// What must be read, for gangs whose size is not known and for those that are stuck.
    pub fn gang_queries(&mut self, now: Instant) -> Vec<GangQuery> {
        let mut queries = BTreeMap::<&String, GangQuery>::new();
        for (key, gang) in &mut self.gangs.all {
            let is_stuck = gang.stuck_since.is_some_and(|since| since + SETTLING <= now);
            let kind = gang.source().map(|(kind, _)| kind);
            let is_unread = kind.is_some() && gang.group.is_none()
                || is_stuck && gang.has_finished_member.is_none();
            let may_have_changed = !gang.unbound.is_empty() && (kind.is_some() || is_stuck);
            let is_due = |at: Instant| at <= now || is_unread && at > now + MISSING_PERIOD;
            if (is_unread || may_have_changed) && gang.reads_again.is_none_or(is_due) {
                let query = queries.entry(&key.0).or_default();
                query.kinds.extend(kind);
                query.finished |= is_stuck;
                let is_missing = is_unread || gang.group == Some(Lookup::Missing);
                gang.reads_again =
                    Some(now + if is_missing { MISSING_PERIOD } else { READ_PERIOD });
            }
        }
        queries
            .into_iter()
            .map(|(namespace, it)| GangQuery { namespace: namespace.clone(), ..it })
            .collect()
    }

    pub fn observe_gangs(&mut self, query: &GangQuery, facts: &GangFacts) {
        for (key, gang) in self.gangs.all.iter_mut().filter(|(key, _)| key.0 == query.namespace) {
            let before = (gang.group, gang.has_finished_member);
            if let Some((kind, name)) = gang.source().filter(|(kind, _)| query.kinds.contains(kind))
            {
                // Where the kind is not installed, the pod's label or annotation means nothing.
                let size = facts.sizes.get(&kind).map_or(Some(1), |all| all.get(name).copied());
                gang.group = Some(size.map_or(Lookup::Missing, Lookup::Size));
            }
            if query.finished && gang.stuck_since.is_some() {
                let waiting = gang.unbound.keys().filter_map(|uid| self.waiters.get(uid));
                let controllers: BTreeSet<_> =
                    waiting.filter_map(|it| it.pending.meta.controller.as_ref()).collect();
                let began =
                    gang.bound.keys().filter_map(|uid| Some(self.holders.get(uid)?.created)).min();
                // An earlier run of the same name has other controllers, and older pods.
                let is_of_this_run = |it: &PodMeta| {
                    it.gang.as_ref().is_some_and(|own| own.name == key.1)
                        && (it.controller.as_ref().is_some_and(|it| controllers.contains(it))
                            || began.is_some_and(|began| {
                                it.created >= began.saturating_sub(ONE_RUN_SECONDS)
                            }))
                };
                gang.has_finished_member = Some(facts.finished.iter().any(is_of_this_run));
            }
            if before != (gang.group, gang.has_finished_member) {
                (gang.searched_at, gang.is_due) = (None, true);
            }
        }
    }

    /// Notes which gangs are stuck, and returns the members of those that have been half for too long.
    pub(super) fn half_gangs(&mut self, now: Instant) -> Vec<PodRef> {
        let has_news = |gang: &Gang| !gang.unbound.is_empty() || gang.stuck_since.is_some();
        let keys: Vec<_> =
            self.gangs.all.iter().filter(|it| has_news(it.1)).map(|it| it.0.clone()).collect();
        let mut doomed = Vec::new();
        for key in keys {
            let census = self.gangs.all.get(&key).and_then(|gang| self.census(gang).ok());
            let Some(gang) = self.gangs.all.get_mut(&key) else { continue };
            let Some(Census { needed, waiting, is_half, .. }) =
                census.filter(|it| !it.waiting.is_empty())
            else {
                (gang.stuck_since, gang.half_since, gang.has_finished_member) = (None, None, None);
                continue;
            };
            let is_complete = waiting.len() >= needed;
            gang.half_since = (is_complete && is_half).then(|| gang.half_since.unwrap_or(now));
            if is_complete && !is_half {
                gang.stuck_since = None;
                gang.has_finished_member.take_if(|it| !*it || needed > 0);
                continue;
            }
            gang.stuck_since.get_or_insert(now);
            let is_overdue = gang.half_since.is_some_and(|since| since + HALF_GANG_LIFE <= now);
            if is_overdue && gang.has_finished_member == Some(false) && gang.round.is_none() {
                doomed.extend(
                    gang.bound.keys().filter(|uid| !self.spared.contains_key(uid)).cloned(),
                );
            }
        }
        self.spared.extend(doomed.iter().map(|uid| (uid.clone(), now + REPRIEVE)));
        let doomed = doomed.iter().filter_map(|uid| self.meta(uid)).filter(|it| !it.is_leaving);
        doomed.map(|it| it.pod.clone()).collect()
    }
}
