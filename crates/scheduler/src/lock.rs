//! The state, behind its lock, and whether this replica may decide by it.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use aliquot_model::Config;
use anyhow::ensure;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::state::store::SchedulerState;

/// kube-scheduler knows that it leads a moment before we do, and our state then takes a while.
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
pub struct StateLock {
    config: Config,
    state: Mutex<SchedulerState>,
    pub role: watch::Sender<Role>,
    /// Rung when the state was thrown away, and the cluster must be read again.
    pub spoilt: Notify,
}

impl StateLock {
    pub fn new(config: Config) -> Self {
        Self { state: SchedulerState::new(&config).into(), config, ..Self::default() }
    }

    /// A panic may have left the state half changed, so it is not used again. The process goes
    /// on, as its webhook needs no state, and no GPU pod can be created without it.
    pub fn state(&self) -> MutexGuard<'_, SchedulerState> {
        self.state.lock().unwrap_or_else(|poisoned| {
            tracing::error!(
                "a panic has spoilt the scheduler's state, so the cluster is read again; please report it"
            );
            let mut state = poisoned.into_inner();
            self.state.clear_poison();
            self.clear(&mut state);
            self.spoilt.notify_one();
            state
        })
    }

    pub fn clear(&self, state: &mut SchedulerState) {
        self.role.send_replace(Role::Reading);
        *state = SchedulerState::new(&self.config);
    }

    /// Decides on a complete state, as the leader, or not at all.
    pub async fn as_leader<T>(
        &self,
        decide: impl FnOnce(&mut SchedulerState) -> T,
    ) -> anyhow::Result<T> {
        let mut role = self.role.subscribe();
        let _ = timeout(TAKEOVER_PATIENCE, role.wait_for(|it| *it == Role::Leader)).await;
        let mut state = self.state();
        ensure!(
            *role.borrow() == Role::Leader,
            "this replica of Aliquot does not lead, or is still reading the cluster"
        );
        Ok(decide(&mut state))
    }
}

#[cfg(test)]
mod tests {
    use aliquot_model::Host;
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn after_a_panic_nothing_is_decided_until_the_cluster_has_been_read_again() {
        let state = StateLock::default();
        state.role.send_replace(Role::Leader);
        let half_done = || {
            let mut state = state.state();
            state.observe_allocatable("ash", Some(Host::AMPLE));
            panic!("in the middle of a change");
        };
        std::thread::scope(|scope| scope.spawn(half_done).join().unwrap_err());
        assert!(state.as_leader(|_| ()).await.is_err());
        assert_eq!(state.state().cluster().nodes().count(), 0);
        assert!(state.spoilt.notified().now_or_never().is_some());
    }
}
