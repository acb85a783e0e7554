//! Labels, packed into one string. As a map they would be half of all that is kept of a pod.

use std::collections::BTreeMap;

use itertools::Itertools;
use kube::core::{Selector, SelectorExt};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    /// The API server allows it in no key or value.
    const SEPARATOR: &str = "\0";

    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(pairs.into_iter().flat_map(<[_; 2]>::from).join(Self::SEPARATOR).into())
    }

    pub fn of(labels: Option<&BTreeMap<String, String>>) -> Self {
        Self::new(labels.into_iter().flatten().map(|(key, it)| (&**key, &**it)))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.split('\0').tuples().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    pub fn meet(&self, selector: &Selector) -> bool {
        selector.matches(&self.0.split(Self::SEPARATOR).map(String::from).tuples().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_taken_for_a_key() {
        let labels = Labels::new([("app", "tier"), ("empty", ""), ("tier", "web")]);
        let has = |key, value| labels.meet(&Selector::from_iter([(key, value)]));
        assert_eq!(
            [has("tier", "web"), has("empty", ""), has("tier", "empty")],
            [true, true, false]
        );
        assert!(Labels::default().meet(&Selector::default()));
    }
}
