//! The labellers alone, as stand-ins for GPU Feature Discovery and AMD's node labeller.

use std::time::Duration;

use aliquot_devices::HostRoot;
use aliquot_devices::amd::backend::Amd;
use futures::StreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use crate::labels::amd;
use crate::labels::set::Labels;
use crate::sink::{Cluster, Sink};

const RETRY_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Once,
    /// Once, and then stay running.
    Infinite,
    Every(Duration),
}

pub struct Job {
    pub read: Box<dyn FnMut() -> anyhow::Result<Labels>>,
    pub sink: Sink,
    pub schedule: Schedule,
    /// Whether a failure of the very first pass ends the program.
    pub fails_fast: bool,
}

pub fn amd_job(host: HostRoot, kinds: Vec<&'static str>, cluster: Cluster) -> Job {
    let (mut reader, with_drm) =
        (Amd::default(), kinds.contains(&"family") || kinds.contains(&"firmware"));
    let read = move || {
        let (facts, problems) = reader.read(&host, with_drm)?;
        let mut labels = amd::labels(&facts, &kinds);
        labels.notes.extend(problems);
        Ok(labels)
    };
    let (sink, schedule) =
        (Sink::Node { cluster, owns: amd::owns }, Schedule::Every(Duration::from_secs(60)));
    Job { read: Box::new(read), sink, schedule, fails_fast: false }
}

/// Runs until a signal ends it. SIGHUP calls `load` again. After the first pass, a failure
/// leaves the last labels standing, and is tried again.
pub async fn run(load: impl Fn() -> anyhow::Result<Job>) -> anyhow::Result<()> {
    let (mut reload, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut job = load()?;
    let mut outlet = job.sink.open().await?;
    let (mut is_first, mut logged) = (true, Vec::new());
    loop {
        let mut pass = async || {
            let labels = (job.read)()?;
            labels
                .notes
                .iter()
                .filter(|it| !logged.contains(*it))
                .for_each(|note| tracing::warn!("{note}"));
            logged.clone_from(&labels.notes);
            outlet.write(&labels).await
        };
        let pause = match (pass().await, job.schedule) {
            (outcome, Schedule::Once) => return outcome,
            (Err(error), _) if is_first && job.fails_fast => return Err(error),
            (Err(error), schedule) => {
                tracing::warn!("{error:#}; trying again");
                Some(if let Schedule::Every(period) = schedule {
                    period.min(RETRY_PERIOD)
                } else {
                    RETRY_PERIOD
                })
            }
            (Ok(()), Schedule::Every(period)) => Some(period),
            (Ok(()), Schedule::Infinite) => None,
        };
        is_first = false;
        let due = pause.and_then(|pause| Instant::now().checked_add(pause));
        tokio::select! {
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            Some(()) = outlet.changes.next() => {}
            _ = reload.recv() => match async { let job = load()?; anyhow::Ok((job.sink.open().await?, job)) }.await {
                Ok((next_outlet, next)) => {
                    if next.sink.file() != job.sink.file() {
                        job.sink.remove_file();
                    }
                    (outlet, job) = (next_outlet, next);
                }
                Err(error) => tracing::warn!("{error:#}; keeping the earlier settings"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = quit.recv() => break,
        }
    }
    if job.schedule != Schedule::Infinite {
        job.sink.remove_file();
    }
    Ok(())
}
