//! The annotations that keep an autoscaler from removing a Node.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const KEYS: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];

/// Lists those of `KEYS` that Aliquot added. Any other is an administrator's, and is left alone.
pub const RECORD: &str = "aliquot.dev/protection";

/// By annotation: its new value, or `None` to remove it.
pub type Changes = BTreeMap<String, Option<String>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protection {
    present: [bool; 2],
    /// By Aliquot, and not changed since.
    added: [bool; 2],
    has_record: bool,
}

impl Protection {
    pub fn read(node: &ObjectMeta) -> Self {
        let get = |key| node.annotations.as_ref()?.get(key);
        let is_listed = |key| get(RECORD).is_some_and(|all| all.split(',').any(|it| it == key));
        Self {
            present: KEYS.map(|key| get(key).is_some()),
            added: KEYS.map(|key| is_listed(key) && get(key).is_some_and(|it| it == "true")),
            has_record: get(RECORD).is_some(),
        }
    }

    /// Empty if the Node is as it should be.
    pub fn changes(self, is_wanted: bool) -> Changes {
        let keys = || KEYS.into_iter().zip(self.present.into_iter().zip(self.added));
        let changed = keys().filter(|(_, (present, added))| match is_wanted {
            true => !present,
            false => *added,
        });
        let mut changes: Changes =
            changed.map(|(key, _)| (key.to_owned(), is_wanted.then(|| "true".into()))).collect();
        if !changes.is_empty() || self.has_record && !is_wanted {
            let ours = keys().filter(|(_, (present, added))| *added || !present);
            changes.insert(RECORD.into(), is_wanted.then(|| ours.map(|it| it.0).join(",")));
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(node: &mut ObjectMeta, is_wanted: bool) {
        for (key, value) in Protection::read(node).changes(is_wanted) {
            let all = node.annotations.get_or_insert_default();
            all.remove(&key);
            all.extend(value.map(|value| (key, value)));
        }
        assert!(Protection::read(node).changes(is_wanted).is_empty());
    }

    #[test]
    fn an_administrators_own_annotation_is_neither_changed_nor_removed() {
        for own in [None, Some("true"), Some("false")] {
            let annotations = own.map(|it| (KEYS[1].to_owned(), it.to_owned()));
            let before = BTreeMap::from_iter(annotations);
            let mut node = ObjectMeta { annotations: Some(before.clone()), ..Default::default() };
            settle(&mut node, true);
            let values = KEYS.map(|key| node.annotations.as_ref().unwrap()[key].as_str());
            assert_eq!(values, ["true", own.unwrap_or("true")]);
            settle(&mut node, false);
            assert_eq!(node.annotations, Some(before));
        }
    }

    #[test]
    fn a_value_that_an_administrator_has_overwritten_is_theirs_from_then_on() {
        let mut node = ObjectMeta::default();
        settle(&mut node, true);
        let own = BTreeMap::from(KEYS.map(|key| (key.to_owned(), "false".to_owned())));
        node.annotations.as_mut().unwrap().extend(own.clone());
        [true, false, true].into_iter().for_each(|is_wanted| settle(&mut node, is_wanted));
        assert_eq!(node.annotations, Some(own));
    }
}
