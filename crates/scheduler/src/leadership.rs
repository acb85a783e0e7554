//! Which replica places pods: the one whose kube-scheduler holds the lease.
//!
//! There is no second election, so the two cannot disagree for long. A follower's state may lag by
//! any amount, so each term begins with an empty state and a consistent read.

use std::future::pending;
use std::pin::pin;

use anyhow::Context;
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Api;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::Semaphore;

use crate::context::Scheduler;
use crate::lock::Role;
use crate::{leader, watch};

/// One unbroken hold of the lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Term {
    holder: String,
    transitions: Option<i32>,
}

/// kube-scheduler signs with its host name, which is its pod's, and a random suffix.
fn own_term(lease: LeaseSpec, host: &str) -> Option<Term> {
    let holder = lease.holder_identity?;
    let is_own = holder.rsplit_once('_').is_some_and(|(name, _)| name == host);
    is_own.then_some(Term { holder, transitions: lease.lease_transitions })
}

fn terms(scheduler: &Scheduler) -> impl Stream<Item = Option<Term>> {
    let Some(name) = &scheduler.options.lease else {
        return stream::iter([Some(Term::default())]).chain(stream::pending()).left_stream();
    };
    let leases = Api::<Lease>::namespaced(scheduler.client.clone(), &scheduler.options.namespace);
    let changes = watcher::watch_object(leases, name).backoff(aliquot_daemon::backoff());
    let term = async |change: watcher::Result<Option<Lease>>| {
        let warn =
            |error: &_| tracing::warn!(%error, "watching the lease failed, and is tried again");
        let lease = change.inspect_err(warn).ok()?.and_then(|lease| lease.spec);
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Some(lease.and_then(|lease| own_term(lease, &host)))
    };
    changes.filter_map(term).right_stream()
}

pub async fn serve_terms(scheduler: &Scheduler) -> anyhow::Result<()> {
    let mut terms = pin!(terms(scheduler));
    let mut current = terms.next().await;
    loop {
        let term = current.context("the watch of the lease ended")?;
        let mut changes = terms.by_ref().filter(|next| std::future::ready(*next != term));
        current = tokio::select! {
            biased;
            () = scheduler.lock.spoilt.notified() => Some(term.clone()),
            ended = serve(scheduler, term.is_some()) => return ended,
            next = changes.next() => next,
        };
    }
}

async fn serve(scheduler: &Scheduler, leads: bool) -> anyhow::Result<()> {
    scheduler.lock.clear(&mut scheduler.state());
    let lists = Semaphore::new(0);
    let duties = async {
        lists.acquire_many(watch::KINDS).await?.forget();
        let role = if leads { Role::Leader } else { Role::Follower };
        scheduler.lock.role.send_replace(role);
        tracing::info!(?role, "read the cluster");
        if leads { leader::lead(scheduler).await } else { leader::follow(scheduler).await }
    };
    // Only Volcano asks a follower about room.
    if !leads && scheduler.options.rules.config.volcano_address.is_none() {
        scheduler.lock.role.send_replace(Role::Follower);
        return pending().await;
    }
    tokio::select! {
        ended = watch::all(scheduler, &lists) => ended,
        ended = duties => ended,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_pods_hold_counts_and_each_hold_is_a_new_term() {
        let term = |holder: &str, transitions| {
            let (holder_identity, lease_transitions) = (Some(holder.into()), Some(transitions));
            own_term(LeaseSpec { holder_identity, lease_transitions, ..Default::default() }, "a-1")
        };
        assert_eq!([term("", 1), term("a-12_x", 1), term("a_x", 1)], [None, None, None]);
        assert!(term("a-1_x", 1).is_some());
        assert_ne!(term("a-1_x", 1), term("a-1_y", 1));
        assert_ne!(term("a-1_x", 1), term("a-1_x", 3));
    }
}
