//! Warns the pods that have been idle for as long as they allow, and then offers their room.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use aliquot_cluster::elastic::{RECLAIM_WHEN_IDLE, reclaim_after};
use aliquot_cluster::object::namespace;
use aliquot_model::Uid;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::runtime::reflector::{ObjectRef, Store};

use crate::context::Agent;
use crate::node_pods::Pods;
use crate::publish::events::warn;

/// The warning comes a tenth of the time ahead, and at most this long.
const LONGEST_NOTICE: Duration = Duration::from_secs(600);

/// When each pod was warned, that has stayed idle since.
#[derive(Default)]
pub struct Warnings(HashMap<Uid, Instant>);

/// A value that cannot be read offers nothing.
fn allowed(pod: &Pod, namespaces: &Store<Namespace>) -> Option<Duration> {
    let default = || {
        reclaim_after(&namespaces.get(&ObjectRef::new(&namespace(&pod.metadata)))?.metadata).ok()?
    };
    reclaim_after(&pod.metadata).ok()?.or_else(default)?
}

impl Warnings {
    /// Returns the pods that give way now. `idle` has the seconds of their containers.
    pub async fn tend(
        &mut self,
        agent: &Agent,
        (pods, namespaces): (&Pods, &Store<Namespace>),
        idle: &BTreeMap<Uid, BTreeMap<String, u64>>,
    ) -> BTreeSet<Uid> {
        let (before, mut due) = (std::mem::take(&mut self.0), BTreeSet::new());
        for (uid, pod) in pods {
            let time =
                idle.get(uid).and_then(|it| it.values().min()).map(|it| Duration::from_secs(*it));
            let Some((time, allowed)) = time.zip(allowed(pod, namespaces)) else { continue };
            let notice = (allowed / 10).min(LONGEST_NOTICE);
            if time + notice < allowed {
                continue;
            }
            let note = format!(
                "its GPU is idle; unless it computes within {} s, {RECLAIM_WHEN_IDLE} lets any pod that finds no room evict it",
                notice.as_secs().max(1)
            );
            let warned = match before.get(uid) {
                Some(warned) => *warned,
                None if warn(agent, pod, "GPUIdle", &note).await => Instant::now(),
                None => continue,
            };
            self.0.insert(uid.clone(), warned);
            due.extend((time >= allowed && warned.elapsed() >= notice).then(|| uid.clone()));
        }
        due
    }
}
