//! A set of labels that Kubernetes accepts, and the spelling that both vendors' labels share.

use std::collections::BTreeMap;

/// Kubernetes' limit on a value, and on the part of a key after the slash.
pub const MAX_LENGTH: usize = 63;

/// Every label in it is valid, since one that is not makes the API server refuse them all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels {
    pub map: BTreeMap<String, String>,
    /// What was repaired or left out, for the log.
    pub notes: Vec<String>,
}

impl Labels {
    pub(super) fn set(&mut self, key: &str, value: impl ToString) {
        let value = value.to_string();
        let (prefix, name) = key.split_once('/').unwrap_or(("", key));
        let label = (format!("{prefix}/{}", repaired(name)), repaired(&value));
        if (label.0.as_str(), &label.1) != (key, &value) {
            self.notes.push(format!(
                "{key}={value} is not a valid label, and is written as {}={}",
                label.0, label.1
            ));
        }
        self.map.insert(label.0, label.1);
    }

    pub fn merge(&mut self, other: Self) {
        self.map.extend(other.map);
        self.notes.extend(other.notes);
    }

    /// `key=value`, sorted bytewise.
    pub fn lines(&self) -> Vec<String> {
        let mut lines: Vec<_> =
            self.map.iter().map(|(key, value)| format!("{key}={value}")).collect();
        lines.sort();
        lines
    }

    /// What to set, and with `None` what to remove, so that a Node has these labels. Of its
    /// present ones, only those that `owns` accepts are ever removed.
    pub fn changes(
        &self,
        present: &BTreeMap<String, String>,
        owns: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, Option<String>> {
        let stale = present.keys().filter(|key| owns(key) && !self.map.contains_key(*key));
        let fresh = self.map.iter().filter(|(key, value)| present.get(*key) != Some(value));
        let removals = stale.map(|key| (key.clone(), None));
        removals.chain(fresh.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
    }
}

pub fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Valid text is kept as it is. Users select on the result, so the rule must never change.
pub fn repaired(text: &str) -> String {
    let allowed = text.replace(|c| !is_allowed(c), "-");
    let trimmed = allowed.trim_matches(|c: char| !c.is_ascii_alphanumeric());
    if trimmed.len() <= MAX_LENGTH {
        return trimmed.to_owned();
    }
    // FNV-1a, which keeps apart two names that differ only after the cut.
    let hash = trimmed
        .bytes()
        .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{}-{hash:08x}", &trimmed[..MAX_LENGTH - 9])
}

/// A name as GPU Feature Discovery spells it: `Standard PC (Q35)` is `Standard-PC-Q35`.
pub fn hyphenated(name: &str) -> String {
    name.replace(|c| !is_allowed(c) && c != ' ', "")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join("-")
}

pub fn tally<T: Ord>(items: impl IntoIterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    items.into_iter().for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

/// The one value that all of `items` have.
pub fn unanimous<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Option<T> {
    itertools::Itertools::all_equal_value(&mut items.into_iter()).ok()
}
