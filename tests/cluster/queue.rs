//! Tests wait here for a cluster. One that ends hands its cluster to a test that waits for the same.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use xtask::cluster::Cluster;

/// More would run into the kernel's limit on inotify instances.
const CLUSTERS_AT_ONCE: usize = 2;

/// Spells all that a shared cluster is set up with.
pub type Kind = String;

struct Queue {
    running: usize,
    waiting: Vec<Kind>,
    handed_on: Vec<(Kind, Cluster)>,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { running: 0, waiting: Vec::new(), handed_on: Vec::new() });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to have a cluster up.
pub struct Turn(pub Option<Kind>);

impl Turn {
    /// Gives a used cluster of that kind, if there is one by then.
    pub fn wait(kind: Option<Kind>) -> (Self, Option<Cluster>) {
        let mut queue = queue();
        queue.waiting.extend(kind.clone());
        let used =
            |queue: &Queue| queue.handed_on.iter().position(|it| Some(&it.0) == kind.as_ref());
        let must_wait =
            |queue: &mut Queue| used(queue).is_none() && queue.running >= CLUSTERS_AT_ONCE;
        let mut queue = CHANGED.wait_while(queue, must_wait).unwrap();
        if let Some(own) = queue.waiting.iter().position(|it| Some(it) == kind.as_ref()) {
            queue.waiting.remove(own);
        }
        let cluster = used(&queue).map(|at| queue.handed_on.remove(at).1);
        queue.running += usize::from(cluster.is_none());
        (Self(kind), cluster)
    }

    /// Takes the cluster down if nobody waits for it.
    pub fn hand_on(&self, cluster: Cluster) {
        let Some(kind) = &self.0 else { return };
        let mut queue = queue();
        let served = queue.handed_on.iter().filter(|it| it.0 == *kind).count();
        if queue.waiting.iter().filter(|it| *it == kind).count() > served {
            // It counts for the next test, as this turn is about to end.
            queue.running += 1;
            queue.handed_on.push((kind.clone(), cluster));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        queue().running -= 1;
        CHANGED.notify_all();
    }
}
