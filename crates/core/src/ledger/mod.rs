//! The scheduler's state: the books, plus the promises that the API server does not show yet.
//!
//! A share is reserved at filter time, and is given up only when it is certain that no Binding
//! carries it. Every method is synchronous, and takes the time as an argument.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::assignment::Assignment;
use crate::books::{Books, Freed, Holding, NodeBook, PodUid};
use crate::inventory::Inventory;
use crate::placement::{Misfit, Placement, Placer, Policy};
use crate::quota::Quota;
use crate::record::RecordError;
use crate::request::Request;

/// How long a filter's reservation waits for its bind. After that, bind picks again.
pub const RESERVATION_LIFE: Duration = Duration::from_secs(30);

/// The API server gives up on a request after a minute, so by now a Binding has landed or never will.
pub const BINDING_SETTLED: Duration = Duration::from_secs(90);

/// Far longer than a watch or kube-scheduler can lag.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
}

/// A GPU pod with no node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unbound {
    pub pod: PodRef,
    pub request: Request,
    pub priority: i32,
    /// In seconds since the epoch. It only orders the queue.
    pub created: i64,
    /// Whether kube-scheduler has put it aside, and needs a reason to try it again.
    pub parked: bool,
    /// Whether it has soft preferences among nodes, which only kube-scheduler can weigh.
    pub has_preferences: bool,
}

/// What the API server says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodState {
    Unbound(Unbound),
    Bound {
        node: String,
        holding: Holding,
    },
    /// It has ended, is gone, or has nothing to do with GPUs.
    Absent,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the pod is not waiting for GPUs: it is bound, deleted, or not yet seen")]
    NotWaiting,
    #[error("a Binding to {node} may still land; the pod is placed again once that is settled")]
    Unsettled { node: String },
    #[error(transparent)]
    Misfit(Misfit),
}

#[derive(Debug)]
struct Promise {
    placement: Placement,
    /// Once a Binding is sent, only the API server can say that the share is free.
    sent: bool,
    due: Instant,
}

#[derive(Debug)]
struct Waiter {
    unbound: Unbound,
    promise: Option<Promise>,
    /// When the watch last showed it, or filter first did.
    seen: Instant,
}

/// Where room may have appeared.
#[derive(Debug, Default)]
pub struct Room {
    nodes: BTreeSet<String>,
    /// The namespaces whose quotas have more left, which is room on every node.
    quotas: BTreeSet<String>,
}

impl Room {
    fn add(&mut self, freed: Option<Freed>) {
        if let Some(Freed { node, quota }) = freed {
            self.nodes.insert(node);
            self.quotas.extend(quota);
        }
    }
}

/// The pods to offer the room that has appeared, most deserving first.
#[derive(Debug, Default)]
pub struct RetryRound {
    pub room: Room,
    pub pods: Vec<PodRef>,
}

#[derive(Debug, Default)]
pub struct Ledger {
    books: Books,
    policy: Policy,
    waiters: HashMap<PodUid, Waiter>,
    roomier: Room,
    /// Pods that ended while waiting. Older news of one must not book its share again.
    tombstones: HashMap<PodUid, Instant>,
}

impl Ledger {
    /// `policy` is for the pods that name none.
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn books(&self) -> &Books {
        &self.books
    }

    pub fn observe_node(&mut self, name: &str, inventory: Result<Inventory, RecordError>) {
        if self.books.set_inventory(name, inventory) {
            self.roomier.nodes.insert(name.to_owned());
        }
    }

    /// Ends a full list of nodes: whichever it lacked is gone.
    pub fn retain_nodes(&mut self, listed: &HashSet<String>) {
        let known = self.books.nodes().map(|(name, _)| name.to_owned());
        for name in known.filter(|name| !listed.contains(name)).collect::<Vec<_>>() {
            self.books.set_inventory(&name, Ok(Inventory::default()));
        }
    }

    pub fn observe_quota(&mut self, namespace: &str, name: &str, quota: Quota) {
        if self.books.set_quota(namespace, name, quota) {
            self.roomier.quotas.insert(namespace.to_owned());
        }
    }

    /// Ends a full list of quotas, by namespace and name: whichever it lacked is gone.
    pub fn retain_quotas(&mut self, listed: &HashSet<(String, String)>) {
        let known = self.books.quotas().map(|(namespace, name)| (namespace.into(), name.into()));
        for (namespace, name) in known.filter(|it| !listed.contains(it)).collect::<Vec<_>>() {
            self.observe_quota(&namespace, &name, Quota::default());
        }
    }

    pub fn observe_pod(&mut self, uid: &PodUid, state: PodState, now: Instant) {
        if self.tombstones.contains_key(uid) {
            return;
        }
        let freed = match state {
            PodState::Unbound(_) if self.is_bound(uid) => None,
            PodState::Unbound(unbound) => {
                self.admit(unbound, now).seen = now;
                None
            }
            PodState::Bound { node, holding } => {
                self.waiters.remove(uid);
                self.books.hold(uid, &node, holding)
            }
            PodState::Absent => {
                if self.waiters.remove(uid).is_some() {
                    self.tombstones.insert(uid.clone(), now + TOMBSTONE_LIFE);
                }
                self.books.release(uid)
            }
        };
        self.roomier.add(freed);
    }

    /// Ends a full list of pods, begun at `began`: whichever it lacked is gone. A pod with a
    /// promise, or first seen since then, may be newer than the list, and stays.
    pub fn retain_pods(&mut self, listed: &HashSet<PodUid>, began: Instant) {
        let may_be_newer =
            |uid| self.waiters.get(uid).is_some_and(|it| it.promise.is_some() || it.seen >= began);
        let known = self.books.holders().chain(self.waiters.keys());
        let gone = known.filter(|uid| !listed.contains(uid) && !may_be_newer(*uid));
        for uid in gone.cloned().collect::<Vec<_>>() {
            // No tombstone: a list served from a stale cache can lack a pod that lives.
            self.waiters.remove(&uid);
            self.roomier.add(self.books.release(&uid));
        }
    }

    /// Reserves cards on the best of `candidates`, or gives each one's misfit, in their order.
    ///
    /// A pod with preferences gets every node that has room, and its cards are picked at bind.
    pub fn filter(
        &mut self,
        unbound: Unbound,
        candidates: &[String],
        now: Instant,
    ) -> Result<Vec<String>, Vec<Rejection>> {
        let uid = unbound.pod.uid.clone();
        if self.is_bound(&uid) || self.tombstones.contains_key(&uid) {
            return Err(candidates.iter().map(|_| Rejection::NotWaiting).collect());
        }
        // Its annotations may have been corrected since it was first seen.
        let (request, has_preferences) = (unbound.request.clone(), unbound.has_preferences);
        let waiter = self.admit(unbound, now);
        waiter.unbound.request = request;
        if has_preferences && waiter.promise.as_ref().is_none_or(|promise| !promise.sent) {
            self.withdraw(&uid);
            let roomy = self.rank(&uid, candidates);
            if roomy.len() > 1 {
                return Ok(roomy);
            }
        }
        self.reserve(&uid, candidates, now).map(|promise| vec![promise.placement.node.clone()])
    }

    /// Those of `candidates` that have room for a waiting pod, the best first.
    pub fn rank(&self, uid: &PodUid, candidates: &[String]) -> Vec<String> {
        let Some(waiter) = self.waiters.get(uid) else { return Vec::new() };
        let ranked = self.placer(&waiter.unbound.request).rank(self.books_of(candidates));
        ranked.into_iter().map(String::from).collect()
    }

    /// The assignment to send with a Binding to `node`. From here on it stays booked until the
    /// watch shows the pod, or [`Self::settle`] is told that the Binding did not land.
    pub fn bind(
        &mut self,
        uid: &PodUid,
        node: &str,
        now: Instant,
    ) -> Result<Assignment, Rejection> {
        // Picking again checks the fit: a card may have failed since the filter.
        let promise = self
            .reserve(uid, &[node.to_owned()], now)
            .map_err(|mut refusals| refusals.pop().unwrap_or(Rejection::NotWaiting))?;
        (promise.sent, promise.due) = (true, now + BINDING_SETTLED);
        Ok(promise.placement.assignment.clone())
    }

    /// Drops expired reservations, and returns the pods whose Binding the watch has not shown.
    /// The caller reads each one back, and reports to [`Self::settle`].
    pub fn sweep(&mut self, now: Instant) -> Vec<PodRef> {
        self.tombstones.retain(|_, until| *until > now);
        let overdue = self.waiters.values().filter_map(|waiter| {
            let promise = waiter.promise.as_ref().filter(|promise| promise.due <= now)?;
            Some((waiter.unbound.pod.clone(), promise.sent))
        });
        let (sent, unsent): (Vec<_>, Vec<_>) = overdue.partition(|(_, sent)| *sent);
        for (pod, _) in unsent {
            self.withdraw(&pod.uid);
        }
        sent.into_iter().map(|(pod, _)| pod).collect()
    }

    /// Takes in a consistent read of a pod that was begun at `read_at`.
    pub fn settle(&mut self, uid: &PodUid, state: &PodState, read_at: Instant) {
        let promise = self.waiters.get_mut(uid).and_then(|waiter| waiter.promise.as_mut());
        let Some(promise) = promise.filter(|promise| promise.sent) else { return };
        match state {
            PodState::Absent => self.observe_pod(uid, PodState::Absent, read_at),
            PodState::Unbound(_) if promise.due <= read_at => self.withdraw(uid),
            PodState::Unbound(_) => {}
            // The watch may be far behind, so its silence about this pod still proves nothing.
            PodState::Bound { .. } => promise.due = read_at + BINDING_SETTLED,
        }
    }

    /// Takes the room that has appeared since the last round.
    pub fn retry_round(&mut self) -> RetryRound {
        let room = std::mem::take(&mut self.roomier);
        if room.nodes.is_empty() && room.quotas.is_empty() {
            return RetryRound::default();
        }
        let mut parked: Vec<_> =
            self.waiters.values().map(|waiter| &waiter.unbound).filter(|pod| pod.parked).collect();
        parked.sort_by_key(|each| (Reverse(each.priority), each.created, &each.pod.name));
        RetryRound { room, pods: parked.into_iter().map(|each| each.pod.clone()).collect() }
    }

    /// Whether the pod still waits, and fits in `room` now.
    pub fn would_fit(&self, uid: &PodUid, room: &Room) -> bool {
        let waiter = self.waiters.get(uid).filter(|waiter| waiter.promise.is_none());
        waiter.is_some_and(|Waiter { unbound: Unbound { request, .. }, .. }| {
            let mut placer = self.placer(request);
            let placement = if room.quotas.contains(&request.tenant.namespace) {
                placer.best(self.books.nodes(), |_| true)
            } else {
                placer.best(self.books_of(&room.nodes), |_| true)
            };
            placement.is_some()
        })
    }

    fn placer<'a>(&self, request: &'a Request) -> Placer<'a> {
        Placer::new(request, self.policy, &self.books)
    }

    fn books_of<'a>(
        &'a self,
        nodes: impl IntoIterator<Item = &'a String>,
    ) -> impl Iterator<Item = (&'a str, &'a NodeBook)> {
        nodes.into_iter().filter_map(|name| Some((&**name, self.books.node(name)?)))
    }

    fn is_bound(&self, uid: &PodUid) -> bool {
        self.books.holds(uid) && !self.waiters.contains_key(uid)
    }

    fn admit(&mut self, unbound: Unbound, now: Instant) -> &mut Waiter {
        let parked = unbound.parked;
        let entry = self.waiters.entry(unbound.pod.uid.clone());
        let waiter = entry.or_insert(Waiter { unbound, promise: None, seen: now });
        waiter.unbound.parked |= parked;
        waiter
    }

    fn withdraw(&mut self, uid: &PodUid) {
        if self.waiters.get_mut(uid).and_then(|waiter| waiter.promise.take()).is_some() {
            self.roomier.add(self.books.release(uid));
        }
    }

    fn reserve(
        &mut self,
        uid: &PodUid,
        candidates: &[String],
        now: Instant,
    ) -> Result<&mut Promise, Vec<Rejection>> {
        let each = |why: &dyn Fn(&String) -> Rejection| candidates.iter().map(why).collect();
        let Some(mut waiter) = self.waiters.remove(uid) else {
            return Err(each(&|_| Rejection::NotWaiting));
        };
        let refusals = match &waiter.promise {
            // Sending the same Binding twice is safe, and sending another is not.
            Some(Promise { sent: true, placement: Placement { node, .. }, .. }) => {
                let unsettled = |_: &String| Rejection::Unsettled { node: node.clone() };
                (!candidates.contains(node)).then(|| each(&unsettled))
            }
            earlier => {
                let request = &waiter.unbound.request;
                let freed = self.books.release(uid);
                let mut placer = self.placer(request);
                let placement = placer.best(self.books_of(candidates), |_| true);
                if placement.as_ref() != earlier.as_ref().map(|promise| &promise.placement) {
                    self.roomier.add(freed);
                }
                let misfit =
                    |node: &String| Rejection::Misfit(placer.explain(self.books.node(node)));
                let refusals = placement.is_none().then(|| candidates.iter().map(misfit).collect());
                waiter.promise = placement.map(|placement| {
                    self.books.hold(uid, &placement.node, placement.holding(request));
                    Promise { placement, sent: false, due: now + RESERVATION_LIFE }
                });
                refusals
            }
        };
        waiter.unbound.parked |= refusals.is_some();
        let waiter = self.waiters.entry(uid.clone()).or_insert(waiter);
        match (refusals, &mut waiter.promise) {
            (None, Some(promise)) => Ok(promise),
            (refusals, _) => Err(refusals.unwrap_or_default()),
        }
    }
}
