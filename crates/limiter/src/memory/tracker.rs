//! This process's account with each card, which it publishes in the container's usage.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::audit::Unseen;
use super::pool::{Home, Pool};
use super::registry::Registry;
use crate::card::Card;
use crate::ffi::sync::Mutex;
use crate::ffi::types::{AllocationNode, Device, Handle, NvmlProcess};
use crate::ffi::{driver, os};
use crate::time::{MILLISECOND, SECOND};

/// An audit is good for this many times as long as it took, within these bounds.
const THRIFT: u64 = 200;
const GOOD_FOR: (u64, u64) = (250 * MILLISECOND, 5 * SECOND);

#[derive(Default)]
pub struct Tracker {
    pub registry: Registry,
    accounts: BTreeMap<Device, Account>,
    /// The card of each pool that the program made, or `None` for the host.
    pub pool_homes: BTreeMap<Handle, Home>,
    pub graphs: Graphs,
}

pub struct Account {
    card: &'static Card,
    /// Set aside for calls that have not returned.
    pub pending: u64,
    pub unseen: Unseen,
    /// What may have come to that since the last audit.
    pub suspected: u64,
    /// What the process held before it could size itself to its share.
    pub overhead: Option<u64>,
    /// What each holds of the card, whether or not it is handed out.
    pub pools: BTreeMap<Pool, u64>,
    /// Each with the estimate of its size.
    pub contexts: BTreeMap<Handle, u64>,
    pub primary: Option<Handle>,
    audited_until: u64,
    audited_up_to: u64,
    /// What it held after the last audit, unless it may have shrunk unseen since.
    pub audited_at_held: Option<u64>,
}

impl Account {
    fn in_pools(&self) -> u64 {
        self.pools.values().copied().fold(0, u64::saturating_add)
    }

    pub fn processes(&self) -> Option<Vec<NvmlProcess>> {
        driver::nvml_processes((*self.card.nvml.get()?)?)
    }

    fn read_pools(&mut self) {
        for (pool, reserved) in &mut self.pools {
            *reserved = pool.reserved().unwrap_or(*reserved);
        }
    }
}

impl Tracker {
    pub fn account(&mut self, card: &'static Card) -> &mut Account {
        self.accounts.entry(card.device).or_insert_with(|| Account {
            card,
            pending: 0,
            unseen: Unseen::default(),
            pools: BTreeMap::new(),
            contexts: BTreeMap::new(),
            primary: None,
            suspected: 0,
            overhead: None,
            audited_until: 0,
            audited_at_held: None,
            audited_up_to: 0,
        })
    }

    pub fn cards(&self) -> Vec<&'static Card> {
        self.accounts.values().map(|account| account.card).collect()
    }

    pub fn held(&self, card: &Card) -> u64 {
        let (totals, account) =
            (self.registry.totals(card.device), self.accounts.get(&card.device));
        let others =
            account.map_or([0; 4], |it| [it.pending, it.unseen.bytes, it.suspected, it.in_pools()]);
        others.into_iter().chain([totals.on_card, totals.managed]).fold(0, u64::saturating_add)
    }

    pub fn publish(&self, slot: usize) {
        self.accounts
            .values()
            .for_each(|account| account.card.row.set(slot, self.held(account.card)));
    }

    pub fn read_pools(&mut self) {
        self.accounts.values_mut().for_each(Account::read_pools);
    }

    /// NVML is slow, so it is asked only now and then, and for each `step` by which the process grows.
    pub fn is_audit_due(&mut self, card: &'static Card, more: u64, step: u64) -> bool {
        let wanted = self.held(card).saturating_add(more);
        let account = self.account(card);
        let is_due = wanted > account.audited_up_to || os::now() > account.audited_until;
        if is_due {
            account.audited_up_to = wanted.saturating_add(step);
        }
        is_due
    }

    /// Whether another would find the same.
    pub fn is_audit_current(&mut self, card: &'static Card) -> bool {
        let held = self.held(card);
        let account = self.account(card);
        account.audited_at_held == Some(held) && os::now() <= account.audited_until
    }

    /// `is_changing` says, once NVML has answered, whether another thread is in the driver.
    pub fn audit(&mut self, card: &'static Card, is_changing: impl FnOnce() -> bool) {
        let on_card = self.registry.totals(card.device).on_card;
        let account = self.account(card);
        account.read_pools();
        let began = os::now();
        if let Some(processes) =
            (!account.contexts.is_empty()).then(|| account.processes()).flatten()
        {
            let booked = on_card.saturating_add(account.in_pools()).saturating_add(account.pending);
            account.unseen.update(&processes, booked, is_changing());
        }
        let good_for =
            os::now().saturating_sub(began).saturating_mul(THRIFT).clamp(GOOD_FOR.0, GOOD_FOR.1);
        (account.suspected, account.audited_until) = (0, began.saturating_add(good_for));
        self.account(card).audited_at_held = Some(self.held(card));
    }
}

#[derive(Default)]
pub struct Memory {
    pub tracker: Mutex<Tracker>,
    /// The calls that the driver may have carried out, and the tracker not yet.
    pub in_flight: AtomicUsize,
    /// Whether anything was ever taken from a pool, or a graph ever allocated.
    pub has_pools: AtomicBool,
    pub next_audit: AtomicU64,
}

#[derive(Default)]
pub struct Graphs {
    /// For each executable graph that allocates or frees.
    pub plans: BTreeMap<Handle, Arc<Plan>>,
    /// What graphs have left allocated, by address.
    pub left: BTreeMap<Handle, AllocationNode>,
}

pub struct Plan {
    /// The most that it holds of each card.
    pub needs: Vec<(Device, u64)>,
    /// By address.
    pub leaves: BTreeMap<Handle, AllocationNode>,
    pub frees: Vec<Handle>,
}
