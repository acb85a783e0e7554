//! The scheduler's state: the books, plus the promises that the API server does not show yet.
//!
//! A share is reserved at filter time, and is given up only when it is certain that no write
//! carries it. Every method is synchronous, and takes the time as an argument.

mod chores;
mod gate;
mod guests;
mod nominate;
mod observe;
mod pods;
mod promise;
mod retry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

pub use chores::Chore;
pub use gate::Gate;
pub use nominate::Offer;
pub use pods::{Applicant, PodRef, PodState, Standing, Stray};
pub use retry::{RetryRound, Room};

use crate::books::{Books, NodeBook, PodUid};
use crate::placement::{Cause, Misfit, Placement, Placer, Policy};
use crate::preemption::Budget;
use crate::report::Report;
use crate::request::Request;

/// How long a filter's reservation waits for its bind. After that, bind picks again.
pub(crate) const RESERVATION_LIFE: Duration = Duration::from_secs(30);

/// The API server gives up on a request after a minute, so by now a write has landed or never will.
pub(crate) const WRITE_SETTLED: Duration = Duration::from_secs(90);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the pod is not waiting for GPUs: it is bound, deleted, or not yet seen")]
    NotWaiting,
    #[error("a Binding to {node} may still land; the pod is placed again once that is settled")]
    Unsettled { node: String },
    #[error("node's Aliquot agent is not running")]
    Unattended,
    #[error("node's Aliquot agent cannot prepare containers: {cause}")]
    Stuck { cause: String },
    #[error(
        "node's kubelet would fail a pod that asks for {resource}, until it has forgotten the plugin that served it; that takes five minutes"
    )]
    Retiring { resource: String },
    #[error("node's room is kept for the pod, which waits for pods of lower priority to end")]
    Nominated,
    #[error(transparent)]
    Misfit(Misfit),
}

impl Rejection {
    /// `None` if it says nothing of the node.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::NotWaiting | Self::Unsettled { .. } | Self::Nominated => None,
            Self::Unattended | Self::Stuck { .. } | Self::Retiring { .. } => Some(Cause::Node),
            Self::Misfit(misfit) => misfit.cause(),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Stage {
    /// Its room is still held by these pods, and is kept from all others meanwhile.
    Nominated(Vec<PodUid>),
    Reserved,
    /// From here on, only the API server can say that the share is free.
    Sent,
}

#[derive(Debug)]
struct Promise {
    placement: Placement,
    stage: Stage,
    due: Instant,
}

#[derive(Debug)]
struct Waiter {
    applicant: Applicant,
    promise: Option<Promise>,
    /// When the watch last showed it, or filter first did.
    seen: Instant,
    /// No chore is done for it before then.
    rests_until: Instant,
    /// Why it has no cards, as it was last told.
    told: Option<String>,
    /// Whether its nomination was made in spite of a disruption budget.
    breaks_budgets: bool,
}

impl Waiter {
    fn stage(&self) -> Option<&Stage> {
        self.promise.as_ref().map(|promise| &promise.stage)
    }

    fn is_nominated(&self) -> bool {
        matches!(self.stage(), Some(Stage::Nominated(_)))
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    books: Books,
    policy: Policy,
    /// The pods that have no cards yet.
    waiters: HashMap<PodUid, Waiter>,
    /// The pods that have.
    holders: HashMap<PodUid, Standing>,
    /// The waiters and holders that have a node and no assignment, and those of each node.
    strays: HashMap<PodUid, Stray>,
    strays_on: BTreeMap<String, BTreeSet<PodUid>>,
    /// The waiters that have a nomination, here or in their status.
    nominees: BTreeSet<PodUid>,
    /// No pod so far had a lower priority, so most pods need no search for victims.
    lowest_priority: i32,
    /// By namespace and name.
    budgets: BTreeMap<String, BTreeMap<String, Budget>>,
    /// Pods whose eviction is not tried again for a while.
    spared: HashMap<PodUid, Instant>,
    /// Pods that the API server has lately refused to evict, whatever the budgets here say.
    guarded: HashMap<PodUid, Instant>,
    /// Pods that a deposed leader placed past a quota.
    latecomers: BTreeSet<PodUid>,
    /// Pods with no GPU that were sent to a node, and until when they are counted there unseen.
    steered: HashMap<PodUid, Instant>,
    reports: HashMap<String, Report>,
    /// The node of each agent that is up.
    agents: HashMap<PodUid, String>,
    gates: HashMap<String, Gate>,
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

    /// How many GPU pods have no cards, and no promise of any.
    pub fn waiting(&self) -> usize {
        self.waiters.values().filter(|it| it.promise.is_none() || it.is_nominated()).count()
    }

    fn placer<'a>(&'a self, request: &'a Request) -> Placer<'a> {
        Placer::new(request, self.policy, &self.books)
    }

    fn gate(&self, node: &str, applicant: &Applicant) -> Option<Rejection> {
        let gate = self.gates.get(node)?;
        // A pod that is on the node already has met its kubelet.
        let has_arrived = self.strays.contains_key(&applicant.standing.pod.uid);
        gate.against(if has_arrived { &[] } else { &applicant.resources })
    }

    /// Those of `nodes` that have a book, and are open to the pod.
    fn books_of<'a>(
        &'a self,
        nodes: impl IntoIterator<Item = &'a (impl AsRef<str> + ?Sized + 'a)>,
        applicant: &'a Applicant,
    ) -> impl Iterator<Item = (&'a str, &'a NodeBook)> {
        let open = nodes.into_iter().map(AsRef::as_ref);
        let open = open.filter(|name| self.gate(name, applicant).is_none());
        open.filter_map(|name| Some((name, self.books.node(name)?)))
    }

    fn admit(&mut self, applicant: Applicant, now: Instant) -> &mut Waiter {
        let (uid, parked) = (applicant.standing.pod.uid.clone(), applicant.parked);
        self.lowest_priority = self.lowest_priority.min(applicant.standing.priority);
        self.books.note((applicant.standing.created, uid.clone()), &applicant.request);
        let waiter = Waiter {
            applicant,
            promise: None,
            seen: now,
            rests_until: now,
            told: None,
            breaks_budgets: false,
        };
        let waiter = self.waiters.entry(uid).or_insert(waiter);
        waiter.applicant.parked |= parked;
        waiter
    }

    fn withdraw(&mut self, uid: &PodUid) {
        let Some(promise) = self.waiters.get_mut(uid).and_then(|it| it.promise.take()) else {
            return;
        };
        self.roomier.add(self.books.release(uid));
        if let Stage::Nominated(_) = promise.stage {
            self.roomier.disappointed.insert(uid.clone());
            // Its victims no longer count against their budgets.
            self.roomier.has_more_victims |= !self.budgets.is_empty();
        }
    }
}

/// The keys of `known` that a full list lacked.
fn unlisted<K: Eq + std::hash::Hash>(
    known: impl Iterator<Item = K>,
    listed: &HashSet<K>,
) -> Vec<K> {
    known.filter(|key| !listed.contains(key)).collect()
}
