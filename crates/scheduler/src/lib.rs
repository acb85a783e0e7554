//! The scheduler extender and the admission webhook.
//!
//! Watch events feed the core's synchronous state. Filter answers from it with no API call, and
//! bind makes one write. Every replica admits pods, and only the leader places them.

mod admission;
mod certificates;
mod context;
mod extender;
mod leader;
mod leadership;
mod lock;
mod metrics;
pub mod pod_groups;
mod probes;
pub mod state;
mod watch;

use std::sync::Arc;

pub use context::Options;
use context::{Scheduler, WRITES_IN_A_BURST};
use extender::{kube_scheduler, volcano};
use lock::StateLock;
pub use metrics::Metrics;
use tokio::sync::Semaphore;

/// Runs until `stop`, or until it fails. It keeps nothing that the API server lacks, so it may
/// also be killed at any time.
pub async fn run(
    options: Options,
    stop: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let (client, lock) =
        (aliquot_daemon::connect().await?, StateLock::new(options.rules.config.clone()));
    let (metrics, bindings) = (Metrics::default(), Semaphore::new(WRITES_IN_A_BURST));
    let scheduler = Arc::new(Scheduler { options, client, lock, metrics, bindings });
    if scheduler.options.webhook_only {
        return admission::serve(scheduler, stop).await;
    }
    // In tasks of their own, so that no work on the state keeps a call from being accepted.
    tokio::select! {
        ended = tokio::spawn(kube_scheduler::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(admission::serve(scheduler.clone(), stop)) => ended?,
        ended = tokio::spawn(volcano::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(probes::serve(scheduler.clone())) => ended?,
        ended = leadership::serve_terms(&scheduler) => ended,
    }
}
