//! Keeps the reason of a waiting pod the same while other pods come and go.
//!
//! kube-scheduler tries every such pod again whenever anything in the cluster changes, and writes a
//! status and an event for each whose reason reads differently. With a long queue that takes all its time.

use std::time::Instant;

use aliquot_model::Uid;

use super::rejection::Rejection;
use super::reservation::REASON_LIFE;
use super::store::SchedulerState;

impl SchedulerState {
    /// Gives all the nodes that are too full one reason: that of the nearest, as the pod was last told it.
    pub fn steady(&mut self, uid: &Uid, rejections: &mut [Rejection], now: Instant) {
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        let full = rejections.iter_mut().filter_map(|it| match it {
            Rejection::Unfit(unfit) => Some((unfit.nearness()?, unfit)),
            _ => None,
        });
        let full: Vec<_> = full.collect();
        let nearest = full.iter().max_by_key(|(nearness, _)| *nearness);
        let kept = waiter.nearest.take().filter(|(_, since)| now < *since + REASON_LIFE);
        waiter.nearest = nearest.map(|(_, unfit)| kept.unwrap_or(((*unfit).clone(), now)));
        if let Some((reason, _)) = &waiter.nearest {
            full.into_iter().for_each(|(_, unfit)| unfit.clone_from(reason));
        }
    }
}
