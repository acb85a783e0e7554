//! The ledger, behind its lock, and whether this replica may decide by it.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use aliquot_core::ledger::Ledger;
use aliquot_core::placement::Policy;
use anyhow::ensure;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

/// kube-scheduler knows that it leads a moment before we do, and our books then take a while.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Until all the lists are in, a full card would look free.
    #[default]
    Reading,
    Follower,
    Leader,
}

#[derive(Default)]
pub struct State {
    /// For the pods that name none.
    policy: Policy,
    ledger: Mutex<Ledger>,
    pub role: watch::Sender<Role>,
    /// Rung when the books were thrown away, and the cluster must be read again.
    pub spoilt: Notify,
}

impl State {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// A panic may have left the books half changed, so they are not used again. The process goes
    /// on, as its webhook needs no books, and no GPU pod can be created without it.
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(|poisoned| {
            tracing::error!(
                "a panic has spoilt the books, so the cluster is read again; please report it"
            );
            let mut ledger = poisoned.into_inner();
            self.ledger.clear_poison();
            self.clear(&mut ledger);
            self.spoilt.notify_one();
            ledger
        })
    }

    pub fn clear(&self, ledger: &mut Ledger) {
        self.role.send_replace(Role::Reading);
        *ledger = Ledger::new(self.policy);
    }

    /// Decides on whole books, as the leader, or not at all.
    pub async fn as_leader<T>(&self, decide: impl FnOnce(&mut Ledger) -> T) -> anyhow::Result<T> {
        let mut role = self.role.subscribe();
        let _ = timeout(TAKEOVER_PATIENCE, role.wait_for(|it| *it == Role::Leader)).await;
        let mut ledger = self.ledger();
        ensure!(
            *role.borrow() == Role::Leader,
            "this replica of Aliquot does not lead, or is still reading the cluster"
        );
        Ok(decide(&mut ledger))
    }
}

#[cfg(test)]
mod tests {
    use aliquot_core::units::Host;
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn after_a_panic_nothing_is_decided_until_the_cluster_has_been_read_again() {
        let state = State::default();
        state.role.send_replace(Role::Leader);
        let half_done = || {
            let mut ledger = state.ledger();
            ledger.observe_allocatable("ash", Some(Host::AMPLE));
            panic!("in the middle of a change");
        };
        std::thread::scope(|scope| scope.spawn(half_done).join().unwrap_err());
        assert!(state.as_leader(|_| ()).await.is_err());
        assert_eq!(state.ledger().books().nodes().count(), 0);
        assert!(state.spoilt.notified().now_or_never().is_some());
    }
}
