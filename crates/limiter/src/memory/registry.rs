//! What this process has allocated, and what keeps each allocation alive.
//!
//! A free is booked after the driver has done it, by which time another thread may have been given
//! the same address. So each entry has a serial, and a free removes only what was there before it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::ffi::types::{Device, Handle};

pub type Serial = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Address(Handle),
    Array(Handle),
    /// Physical memory, which lives until it is both released and unmapped.
    Physical(Handle),
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub device: Device,
    pub bytes: u64,
    pub is_managed: bool,
    /// The context that takes it along when it ends.
    pub context: Option<Handle>,
}

struct Entry {
    allocation: Allocation,
    references: u64,
    serial: Serial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub on_card: u64,
    /// The driver does not report managed memory as a process's.
    pub managed: u64,
}

#[derive(Default)]
pub struct Registry {
    entries: BTreeMap<Key, Entry>,
    /// By address.
    mappings: BTreeMap<Handle, (Handle, Serial)>,
    totals: BTreeMap<Device, Totals>,
    latest: Serial,
}

impl Registry {
    pub fn latest(&self) -> Serial {
        self.latest
    }

    pub fn totals(&self, device: Device) -> Totals {
        self.totals.get(&device).copied().unwrap_or_default()
    }

    /// The driver gives out only keys that are free, so an entry that is replaced was freed.
    pub fn add(&mut self, key: Key, allocation: Allocation) {
        let entry = Entry { allocation, references: 1, serial: self.next() };
        if let Some(freed) = self.entries.insert(key, entry) {
            self.post(freed.allocation, u64::saturating_sub);
        }
        self.post(allocation, u64::saturating_add);
    }

    /// Returns whether the key is known: memory that was imported is its exporter's to pay for.
    pub fn retain(&mut self, key: Key) -> bool {
        self.entries
            .get_mut(&key)
            .map(|entry| entry.references = entry.references.saturating_add(1))
            .is_some()
    }

    pub fn release(&mut self, key: Key, seen: Serial) {
        let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.serial <= seen) else {
            return;
        };
        entry.references = entry.references.saturating_sub(1);
        if entry.references == 0 {
            self.remove(key);
        }
    }

    pub fn map(&mut self, address: Handle, handle: Handle) {
        let is_ours = self.retain(Key::Physical(handle));
        self.unmap(address, 1, self.latest);
        if is_ours {
            let serial = self.next();
            self.mappings.insert(address, (handle, serial));
        }
    }

    pub fn unmap(&mut self, start: Handle, bytes: u64, seen: Serial) {
        let within = self
            .mappings
            .range(start..)
            .take_while(|(address, _)| address.saturating_sub(start) < bytes);
        let ended: Vec<_> = within
            .filter(|(_, (_, serial))| *serial <= seen)
            .map(|(address, _)| *address)
            .collect();
        for address in ended {
            if let Some((handle, serial)) = self.mappings.remove(&address) {
                self.release(Key::Physical(handle), serial);
            }
        }
    }

    pub fn end_context(&mut self, context: Handle, seen: Serial) {
        let is_its =
            |entry: &Entry| entry.allocation.context == Some(context) && entry.serial <= seen;
        let keys: Vec<_> =
            self.entries.iter().filter(|(_, entry)| is_its(entry)).map(|(key, _)| *key).collect();
        keys.into_iter().for_each(|key| self.remove(key));
    }

    fn remove(&mut self, key: Key) {
        if let Some(entry) = self.entries.remove(&key) {
            self.post(entry.allocation, u64::saturating_sub);
        }
    }

    fn post(&mut self, allocation: Allocation, operation: fn(u64, u64) -> u64) {
        let totals = self.totals.entry(allocation.device).or_default();
        let total = if allocation.is_managed { &mut totals.managed } else { &mut totals.on_card };
        *total = operation(*total, allocation.bytes);
    }

    fn next(&mut self) -> Serial {
        self.latest = self.latest.saturating_add(1);
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(bytes: u64) -> Allocation {
        Allocation { device: 0, bytes, is_managed: false, context: None }
    }

    #[test]
    fn a_late_free_does_not_take_the_next_owners_entry() {
        let (mut registry, key) = (Registry::default(), Key::Address(7));
        registry.add(key, of(100));
        let seen = registry.latest();
        registry.add(key, of(30));
        registry.release(key, seen);
        assert_eq!(registry.totals(0).on_card, 30);
        (0..2).for_each(|_| registry.release(key, registry.latest()));
        assert_eq!(registry.totals(0).on_card, 0);
    }

    #[test]
    fn physical_memory_lives_until_its_last_mapping_and_reference_go() {
        let (mut registry, key) = (Registry::default(), Key::Physical(1));
        registry.add(key, of(100));
        [1000, 1100, 2000].into_iter().for_each(|address| registry.map(address, 1));
        registry.release(key, registry.latest());
        registry.unmap(1000, 1000, registry.latest());
        assert!(registry.retain(key));
        registry.unmap(2000, 100, registry.latest());
        assert_eq!(registry.totals(0).on_card, 100);
        registry.release(key, registry.latest());
        assert_eq!(registry.totals(0).on_card, 0);
    }
}
