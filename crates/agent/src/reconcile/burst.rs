//! Lends a card's free memory to the pods that ask for it, and takes it back when an owner needs it.
//!
//! An owner's limiter waits for memory within its share, and says so. Memory is lent only while
//! every container on the card has such a limiter.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use aliquot_cluster::elastic;
use aliquot_cluster::object::namespace;
use aliquot_model::{DeviceId, HolderKind, Mib, Uid, Vendor};
use aliquot_usage::{CardLimit, Limits};
use k8s_openapi::api::core::v1::Pod;

use super::action::Action;
use super::admission::{Admission, Lending};
use super::pace::Clock;
use super::state::State;
use crate::container::token::Token;

/// How long an owner's allocation waits.
const PATIENCE_SECONDS: u32 = 60;
/// The scheduler gives a borrower ten seconds of grace. This is for when it cannot be reached.
const KILL_AFTER: Duration = Duration::from_secs(20);
/// An owner that has begun to allocate is likely to go on.
const FROZEN_FOR: Duration = Duration::from_secs(30);
/// The driver frees a process's memory a moment after its death.
const RETURNED_WITHIN: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);

struct Borrower<'a> {
    token: &'a Token,
    pod: Option<&'a Pod>,
    used: Mib,
    over: Mib,
}

/// Returns the pods that must be evicted.
pub fn tend(
    state: &mut State,
    admission: &mut Admission,
    clock: &mut Clock,
    actions: &mut Vec<Action>,
) -> BTreeSet<Uid> {
    let (mut loans, limits) = (std::mem::take(&mut state.loans), &state.observed.limits);
    let mut cards = BTreeMap::<&str, Vec<(&Token, &CardLimit)>>::new();
    for (token, all) in limits {
        all.cards.iter().for_each(|it| cards.entry(&it.id).or_default().push((token, it)));
    }
    cards.retain(|_, users| users.iter().any(|(_, it)| it.burst_mib.is_some()));
    // One that has given the memory back, or has been killed, is let off.
    let is_over = |token: &Token, it: &CardLimit| {
        state.used(token, &it.id).is_none_or(|used| used.0 > it.memory_mib)
    };
    loans.condemned.retain(|token, _| {
        limits.get(token).is_some_and(|all| all.cards.iter().any(|it| is_over(token, it)))
    });
    [&mut loans.frozen_until, &mut loans.lent_until]
        .into_iter()
        .for_each(|all| all.retain(|_, it| *it > clock.now));
    for (card, users) in cards {
        clock.again_within(POLL);
        // A container writes these itself, so it is believed only as far as its share goes.
        let need = |(token, limit): &(&Token, &CardLimit)| {
            let own = state.observed.held.get(&((*token).clone(), card.to_owned()))?;
            (own.used.0 <= limit.memory_mib).then_some(own.need.min(own.used))
        };
        let need = users.iter().filter_map(need).fold(Mib(0), Mib::saturating_add);
        let borrowers =
            borrowers(state, admission, card, &users, |it| loans.condemned.contains_key(it));
        let can_all_wait = can_all_wait(state, admission, card, &users);
        let lack = if can_all_wait { need } else { Mib(u64::MAX) };
        loans
            .frozen_until
            .extend((!lack.is_zero()).then(|| (card.to_owned(), clock.now + FROZEN_FOR)));
        loans
            .lent_until
            .extend(borrowers.first().map(|_| (card.to_owned(), clock.now + RETURNED_WITHIN)));
        for token in victims(&borrowers, lack) {
            loans.condemned.entry(token.clone()).or_insert(clock.now + KILL_AFTER);
        }
        for Borrower { token, .. } in borrowers {
            if let Some(due) = loans.condemned.get_mut(token).filter(|it| **it <= clock.now) {
                *due = clock.now + RETURNED_WITHIN;
                actions.push(Action::Kill(token.clone()));
            }
        }
        let is_frozen = loans.frozen_until.contains_key(card) || state.inspection_found.is_none();
        let is_worth_waiting = !is_frozen || loans.lent_until.contains_key(card);
        admission.lending.insert(card.to_owned(), Lending { is_frozen, is_worth_waiting });
    }
    let condemned = admission.node_pods.own().filter(|it| loans.condemned.contains_key(&it.token));
    let pods = condemned.map(|it| it.pod.clone()).collect();
    state.loans = loans;
    pods
}

/// The first few that have `lack` between them, but for those that the others make needless.
fn victims<'a>(borrowers: &[Borrower<'a>], lack: Mib) -> Vec<&'a Token> {
    let freed = |all: &[&Borrower]| all.iter().map(|it| it.used).fold(Mib(0), Mib::saturating_add);
    let mut chosen = Vec::new();
    for borrower in borrowers {
        chosen.extend((freed(&chosen) < lack).then_some(borrower));
    }
    for at in (0..chosen.len()).rev() {
        if freed(&chosen).saturating_sub(chosen[at].used) >= lack {
            chosen.remove(at);
        }
    }
    chosen.into_iter().map(|it| it.token).collect()
}

/// Those that are on their way out come first, and then the lowest priority, and of that the furthest over.
fn borrowers<'a>(
    state: &State,
    admission: &Admission<'a>,
    card: &str,
    users: &[(&'a Token, &CardLimit)],
    is_condemned: impl Fn(&Token) -> bool,
) -> Vec<Borrower<'a>> {
    let node_pods = admission.node_pods;
    let borrower = |(token, limit): &(&'a Token, &CardLimit)| {
        let used = limit.burst_mib.and(state.used(token, card))?;
        let pod = node_pods
            .own()
            .find(|it| it.token == **token)
            .and_then(|it| node_pods.pods.get(&it.pod));
        let over = Some(used.saturating_sub(Mib(limit.memory_mib))).filter(|it| !it.is_zero())?;
        Some(Borrower { token, pod: pod.map(|it| &**it), used, over })
    };
    let mut all: Vec<_> = users.iter().filter_map(borrower).collect();
    all.sort_by_key(|Borrower { token, pod, over, .. }| {
        let staying =
            pod.filter(|it| it.metadata.deletion_timestamp.is_none() && !is_condemned(token));
        (staying.map(|it| it.spec.as_ref().and_then(|it| it.priority).unwrap_or(0)), Reverse(*over))
    });
    all
}

/// A container that has only just started is taken to have the limiter that it was given.
fn can_all_wait(
    state: &State,
    admission: &Admission,
    card: &str,
    users: &[(&Token, &CardLimit)],
) -> bool {
    let (id, Admission { account, node_pods, hardware, .. }) =
        (DeviceId(card.to_owned()), admission);
    let is_exempt = |uid| {
        node_pods
            .pods
            .get(uid)
            .is_some_and(|it| hardware.uncapped_namespaces.contains(&namespace(&it.metadata)))
    };
    let mut holders = account.holders().filter(|(_, it)| it.is_on(&id) || it.unaccounted.is_some());
    holders.all(|(uid, it)| it.kind != HolderKind::AdoptedPod && !is_exempt(uid))
        && users.iter().all(|(token, _)| state.has_live_limiter(token) != Some(false))
}

/// Adds to a share's limits what it may borrow, and whether it waits for those who have.
pub fn lend(limits: &mut Limits, (pod, token): (&Pod, &Token), admission: &Admission) {
    let Admission { hardware, given, lending, .. } = admission;
    let asked = elastic::memory_limit(&pod.metadata).ok().flatten();
    let asked = asked.filter(|_| hardware.allows_burst(&namespace(&pod.metadata)));
    for limit in &mut limits.cards {
        let device =
            hardware.device(&DeviceId(limit.id.clone())).filter(|it| it.vendor == Vendor::Nvidia);
        let most = asked.zip(device).map(|(asked, it)| it.usable(asked.min(it.memory)).0);
        // It stays a borrower, or dropping the annotation would let it keep what it has.
        let mut before = given.get(token).into_iter().flat_map(|it| &it.cards);
        let has_borrowed = before.any(|it| it.id == limit.id && it.burst_mib.is_some());
        limit.burst_mib =
            most.filter(|it| *it > limit.memory_mib).or(has_borrowed.then_some(limit.memory_mib));
        // The first borrower of a card waits for the next pass, which tells its neighbours to wait for it.
        let terms = lending.get(&limit.id);
        limit.is_frozen = limit.burst_mib.is_some() && terms.is_none_or(|it| it.is_frozen);
        limit.patience_seconds = terms.filter(|it| it.is_worth_waiting).map(|_| PATIENCE_SECONDS);
    }
}
