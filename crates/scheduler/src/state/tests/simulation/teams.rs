//! The world's gangs, guarantees and controllers, and what must hold of them. It uses none of the product's code.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::pod_state::PodRef;
use aliquot_model::DeviceId;
use fastrand::Rng;

use super::super::*;
use super::cluster::{Cluster, Pod};

/// In memory, of the 80 that the cards have.
pub const GUARANTEES: [(&str, u64); 2] = [("red", 15), ("blue", 25)];

/// What is watched while no faults occur.
#[derive(Default)]
pub struct Audit {
    /// Whom each set of victims has left for, and their cards. It stays until that pod is given a
    /// node, or loses it to a pod that is more entitled, or one of the cards is used.
    pub vacated: Vec<(Uid, BTreeSet<(String, DeviceId)>)>,
    /// Where each pod or gang has had room made, by the name of the gang or else of the pod.
    pub nominated: BTreeSet<(String, String)>,
    /// The replacements of moved pods, until they are given a node.
    pub homeless: BTreeSet<Uid>,
    /// By namespace: what was staying as the leader began its actions, less what others have taken since.
    pub held: BTreeMap<String, u64>,
    pub flaw: Option<String>,
}

/// One pod with a controller, or a gang of them. `number` is new each time.
pub fn any_pods(random: &mut Rng, number: usize) -> Vec<Pod> {
    let namespace = *random.choice(&["red", "blue", "red", "blue", "plain"]).unwrap();
    let (size, priority) = (*random.choice(&[1, 1, 1, 2, 3]).unwrap(), random.i32(0..3));
    let mut pods = gang(
        &format!("g{number}"),
        size,
        share(random.u64(1..=10), *random.choice(&[0, 0, 30]).unwrap()),
    );
    for PendingPod { meta, request, .. } in &mut pods {
        (meta.pod.namespace, request.scope.namespace) = (namespace.into(), namespace.into());
        (meta.priority, meta.controller, meta.ends) =
            (priority, Some(meta.pod.uid.clone()), number.is_multiple_of(2));
        meta.gang.take_if(|_| size == 1);
    }
    pods.into_iter().map(|it| Pod::new(it, None)).collect()
}

impl Pod {
    fn staying(&self) -> u64 {
        self.grants().filter(|_| !self.pending.meta.is_leaving).map(|it| it.share.memory.0).sum()
    }
}

impl Cluster {
    pub fn audit_namespaces(&mut self) {
        let Some(Audit { held, .. }) = &mut self.audit else { return };
        held.clear();
        for pod in self.pods.values() {
            *held.entry(pod.pending.meta.pod.namespace.clone()).or_default() += pod.staying();
        }
    }
    /// As its controller would, for a pod that has been evicted.
    pub fn remake(&mut self, evicted: &Uid) -> Option<Uid> {
        let old = &self.pods.get(evicted)?.pending;
        let name = format!("r{}", self.logs[0].len());
        let pod = PodRef { uid: uid(&name), name, ..old.meta.pod.clone() };
        let meta = PodMeta { pod, ..old.meta.clone() };
        let new = (meta.controller.is_some() && !meta.is_leaving)
            .then(|| PendingPod::new(meta, old.request.clone()))?;
        let uid = new.meta.pod.uid.clone();
        self.create(Pod::new(new, None));
        self.remade.push(uid.clone());
        Some(uid)
    }

    pub fn cards_of(&self, uid: &Uid) -> Vec<(String, DeviceId)> {
        let pod = self.pods.get(uid).into_iter();
        let grants = pod.flat_map(|pod| {
            pod.assignment
                .iter()
                .flat_map(|it| it.containers.values().flatten())
                .map(move |it| (pod, it))
        });
        grants.filter_map(|(pod, it)| Some((pod.node.clone()?, it.id.clone()))).collect()
    }

    /// `taker` is the namespace of the beneficiary, unless the victims are only moved.
    pub fn audit_evictions(&mut self, victims: &[PodRef], beneficiary: &Uid, taker: Option<&str>) {
        let cards: BTreeSet<_> = victims.iter().flat_map(|it| self.cards_of(&it.uid)).collect();
        if let Some(audit) = &mut self.audit {
            for victim in
                victims.iter().filter(|it| taker.is_some_and(|taker| taker != it.namespace))
            {
                let held = audit.held.entry(victim.namespace.clone()).or_default();
                *held -= self.pods.get(&victim.uid).map_or(0, Pod::staying);
                if GUARANTEES
                    .iter()
                    .any(|(namespace, owed)| *namespace == victim.namespace && *held < *owed)
                {
                    audit
                        .flaw
                        .get_or_insert(format!("{victim} takes its namespace below its guarantee"));
                }
            }
            audit.vacated.extend((!cards.is_empty()).then(|| (beneficiary.clone(), cards)));
        }
    }

    pub fn audit_binding(&mut self, uid: &Uid) {
        let cards = self.cards_of(uid);
        let Some(Pod { pending: PendingPod { meta: taker, .. }, node: Some(node), .. }) =
            self.pods.get(uid)
        else {
            return;
        };
        if let Some(Audit { vacated, nominated, .. }) = &mut self.audit {
            let is_displaced = |PodMeta { priority, pod, gang, .. }: &PodMeta| {
                let is_owner = taker.pod.namespace != pod.namespace
                    && GUARANTEES.iter().any(|it| it.0 == taker.pod.namespace);
                let name = gang.as_ref().map_or(&pod.name, |it| &it.name);
                (taker.priority > *priority || is_owner)
                    && nominated.contains(&(name.clone(), node.clone()))
            };
            vacated.retain(|(beneficiary, all)| {
                !cards.iter().any(|it| all.contains(it))
                    && !self.pods.get(beneficiary).is_some_and(|it| is_displaced(&it.pending.meta))
            });
        }
    }

    pub fn audit_acceptance(&mut self, uid: &Uid) {
        if let Some(audit) = &mut self.audit {
            audit.vacated.retain(|(beneficiary, _)| beneficiary != uid);
            audit.homeless.remove(uid);
        }
    }

    /// Once all has settled.
    pub fn flaw_of_teams(&mut self) -> Option<String> {
        let mut gangs = BTreeMap::<_, (usize, usize)>::new();
        for pod in self.pods.values() {
            if let Some(Membership { name, size: Size::Given(size) }) =
                pod.pending.meta.gang.as_deref()
            {
                let counts = gangs.entry((name, *size)).or_default();
                *counts = (counts.0 + 1, counts.1 + usize::from(pod.node.is_some()));
            }
        }
        let half = gangs
            .iter()
            .find(|((_, size), (all, bound))| all >= size && (1..*size).contains(bound));
        let Audit { vacated, homeless, flaw, .. } = self.audit.take()?;
        flaw.or(half.map(|it| format!("half a gang is left: {it:?}")))
            .or(vacated.first().map(|it| format!("pods were evicted in vain from {it:?}")))
            .or(homeless
                .first()
                .map(|it| format!("{it} has no place, though it replaces a moved pod")))
    }
}
