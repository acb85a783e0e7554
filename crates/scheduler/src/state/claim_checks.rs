//! Claims that must not keep their devices: those past a quota, and those whose pod was never bound.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aliquot_cluster::claim::{self, Wanted};
use aliquot_cluster::pod_state::PodRef;
use aliquot_model::account::holder::Charge;
use aliquot_model::{Mib, QuotaScope, Share, Uid, Vendor};
use aliquot_placement::OverQuota;
use itertools::Itertools;

use super::claim::{Allocated, ClaimKey};
use super::reservation::{REPRIEVE, WRITE_SETTLED};
use super::store::SchedulerState;

/// A pod that is younger may have been placed while no replica led.
const NEW_POD: Duration = Duration::from_secs(60);

impl SchedulerState {
    /// The quota that these requests would exceed. A whole card counts as the `smallest` of its vendor.
    pub fn excess(
        &self,
        scope: &QuotaScope,
        all: &[Wanted],
        smallest: impl Fn(Vendor) -> Mib,
    ) -> Option<OverQuota> {
        let charge = |wanted: &Wanted| {
            let ask = wanted.ask();
            let share = Share::new(ask.memory.of(smallest(ask.vendor)), ask.compute);
            std::iter::repeat_n(
                ((ask.vendor, None), share.into()),
                claim::DEVICES_A_CLAIM.min(ask.count as usize),
            )
        };
        self.cluster.excess(scope, &Charge(all.iter().flat_map(charge).collect()))
    }

    /// It is 1 MiB for as long as no card is known.
    pub fn smallest_card(&self, vendor: Vendor) -> Mib {
        let devices = self.cluster.nodes().flat_map(|(_, account)| account.devices());
        let cards = devices.filter(|it| it.vendor == vendor && !it.is_instance());
        cards.map(|it| it.memory).min().unwrap_or(Mib(1))
    }

    /// The users of the claims that another scheduler has allocated past a quota, each with why.
    /// Of those in doubt the oldest stay, as far as they fit.
    pub(super) fn claimants_over_quota(&mut self, now: Instant) -> Vec<(PodRef, String)> {
        let doubtful = self.claims_in_doubt();
        let lift = |(_, uid): &(_, Uid)| {
            let held = self.cluster.holder(uid).map(|(node, it)| (node.to_owned(), it.clone()));
            self.cluster.release(uid);
            Some((uid.clone(), held?))
        };
        let (lifted, mut all): (HashMap<_, _>, _) =
            (doubtful.iter().filter_map(lift).collect(), Vec::new());
        for (key, uid) in doubtful {
            let users = self.claims.users(&key).filter_map(|it| self.claims.claimant(it));
            let (going, staying): (Vec<_>, Vec<_>) = users
                .map(|it| &it.pending.meta)
                .partition(|it| it.is_leaving || self.spared.contains_key(&it.pod.uid));
            // One that is on its way out must cost no other its place.
            let Some((node, holder)) =
                lifted.get(&uid).filter(|_| going.is_empty() || !staying.is_empty())
            else {
                continue;
            };
            self.cluster.hold(&uid, node, holder.clone());
            if let Some(excess) = self.cluster.overdraft(&uid) {
                all.extend(staying.iter().map(|it| (it.pod.clone(), excess.to_string())));
                self.cluster.release(&uid);
            } else {
                self.claims.unchecked.remove(&key);
            }
        }
        for (uid, (node, holder)) in lifted {
            self.cluster.hold(&uid, &node, holder);
        }
        self.spared.extend(all.iter().map(|(pod, _)| (pod.uid.clone(), now + REPRIEVE)));
        all
    }

    /// The new claims of other schedulers whose quotas are exceeded, each with its holder, the oldest first.
    fn claims_in_doubt(&mut self) -> Vec<(ClaimKey, Uid)> {
        let made = |key: &ClaimKey| self.claims.all.get(key)?.metadata.creation_timestamp.clone();
        let (unchecked, mut all) = (self.claims.unchecked.clone().into_iter(), Vec::new());
        for (key, allocated) in unchecked.sorted_by_cached_key(|(key, _)| (made(key), key.clone()))
        {
            let Some(claim) = self.claims.all.get(&key).filter(|it| claim::node(it).is_some())
            else {
                self.claims.unchecked.remove(&key);
                continue;
            };
            // With none, the watch has yet to show its pod.
            let Some(holder) = self.holder_of(claim) else { continue };
            let is_new = allocated == Allocated::JustNow
                || (self.claims.users(&key).filter_map(|it| self.claims.claimant(it)))
                    .all(|it| it.pending.waited < NEW_POD);
            if is_new && self.cluster.overdraft(&holder).is_some() {
                self.withdraw_reservations_in(&key.0);
            }
            if is_new && self.cluster.overdraft(&holder).is_some() {
                all.push((key, holder));
            } else {
                self.claims.unchecked.remove(&key);
            }
        }
        all
    }

    /// Those that tie a pod to a node that will not take it, each with its version. By now no Binding can land.
    pub(super) fn stranded_claims(&mut self, now: Instant) -> Vec<(ClaimKey, String)> {
        let overdue =
            self.claims.stranded.iter().filter(|(_, since)| **since + WRITE_SETTLED <= now);
        let mut all = Vec::new();
        for key in overdue.map(|(key, _)| key.clone()).collect_vec() {
            self.claims.stranded.insert(key.clone(), now);
            let users = self.claims.users(&key).filter_map(|it| self.waiters.get(it));
            let is_on_its_way = { users }.any(|it| it.reservation.is_some());
            let version =
                self.claims.all.get(&key).and_then(|it| it.metadata.resource_version.clone());
            if let Some(version) = version.filter(|_| !is_on_its_way) {
                self.claims.deallocating.insert(key.clone());
                all.push((key, version));
            }
        }
        all
    }
}
