//! One term of a Kubernetes selector, whether of labels or of quota scopes.

use std::cmp::Ordering;

use itertools::Itertools;

/// A pod's labels, packed into one string: as a map they would be half of all that is kept of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    /// The API server allows it in no key or value.
    const SEPARATOR: &str = "\0";

    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(pairs.into_iter().flat_map(<[_; 2]>::from).join(Self::SEPARATOR).into())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.split(Self::SEPARATOR).tuples().find(|(it, _)| *it == key).map(|(_, value)| value)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Requirement {
    pub fn new(key: &str, operator: &str, values: Option<&[String]>) -> Self {
        let values = values.unwrap_or_default().to_vec();
        Self { key: key.to_owned(), operator: operator.to_owned(), values }
    }

    pub fn all_hold<'a>(all: &[Self], value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        all.iter().all(|it| holds(&it.operator, &it.values, value_of(&it.key)))
    }
}

/// An unknown operator matches nothing.
pub fn holds(operator: &str, values: &[String], actual: Option<&str>) -> bool {
    let order = || Some(actual?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    let is_listed = actual.is_some_and(|actual| values.iter().any(|value| value == actual));
    match operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => order().is_some_and(Ordering::is_gt),
        "Lt" => order().is_some_and(Ordering::is_lt),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_labels_tell_keys_from_values_and_empty_from_absent() {
        let labels = Labels::new([("app", "tier"), ("empty", ""), ("tier", "web")]);
        let found = ["app", "empty", "tier", "web"].map(|key| labels.get(key));
        assert_eq!(found, [Some("tier"), Some(""), Some("web"), None]);
        assert_eq!(Labels::default().get(""), None);
    }
}
