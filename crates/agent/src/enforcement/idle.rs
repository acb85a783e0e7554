//! Warns the pods that have been idle for as long as they allow, and then offers their room.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use aliquot_cluster::elastic::{RECLAIM_WHEN_IDLE, memory_limit, reclaim_after};
use aliquot_cluster::object::namespace;
use aliquot_model::Uid;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::runtime::reflector::{ObjectRef, Store};

use crate::context::Agent;
use crate::node_pods::Pods;
use crate::publish::events::warn;

/// The warning comes a tenth of the time ahead, and at most this long.
const LONGEST_NOTICE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Warnings {
    /// When each pod was warned, that has stayed idle since.
    idle: HashMap<Uid, Instant>,
    /// What each pod has been told is mistaken.
    mistaken: HashMap<Uid, String>,
}

fn allowed(pod: &Pod, namespaces: &Store<Namespace>) -> Result<Option<Duration>, String> {
    let own = reclaim_after(&pod.metadata).map_err(|it| it.to_string())?;
    let home = namespaces.get(&ObjectRef::new(&namespace(&pod.metadata))).filter(|_| own.is_none());
    let default = home.map(|it| reclaim_after(&it.metadata)).transpose();
    Ok(own.or(default.map_err(|it| format!("its Namespace's {it}"))?.flatten()).flatten())
}

impl Warnings {
    /// Only a new pod's annotations pass the webhook.
    async fn tell_of_mistakes(
        &mut self,
        agent: &Agent,
        (pods, namespaces): (&Pods, &Store<Namespace>),
    ) {
        self.mistaken.retain(|uid, _| pods.contains_key(uid));
        for (uid, pod) in
            pods.iter().filter(|(_, it)| aliquot_cluster::pod::assignment(it).is_some())
        {
            let mistake = allowed(pod, namespaces)
                .err()
                .or(memory_limit(&pod.metadata).err().map(|it| it.to_string()));
            if let Some(mistake) = mistake.filter(|it| self.mistaken.get(uid) != Some(it))
                && warn(agent, pod, "GPUAnnotationIgnored", &mistake).await
            {
                self.mistaken.insert(uid.clone(), mistake);
            }
        }
    }
    /// Returns the pods that give way now. `idle` has the seconds of their containers.
    pub async fn tend(
        &mut self,
        agent: &Agent,
        (pods, namespaces): (&Pods, &Store<Namespace>),
        idle: &BTreeMap<Uid, BTreeMap<String, u64>>,
    ) -> BTreeSet<Uid> {
        self.tell_of_mistakes(agent, (pods, namespaces)).await;
        let (before, mut due) = (std::mem::take(&mut self.idle), BTreeSet::new());
        for (uid, pod) in pods {
            let time =
                idle.get(uid).and_then(|it| it.values().min()).map(|it| Duration::from_secs(*it));
            let Some((time, allowed)) = time.zip(allowed(pod, namespaces).ok().flatten()) else {
                continue;
            };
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
            self.idle.insert(uid.clone(), warned);
            due.extend((time >= allowed && warned.elapsed() >= notice).then(|| uid.clone()));
        }
        due
    }
}
