//! One term of a Kubernetes selector, whether of labels or of quota scopes.

use std::cmp::Ordering;
use std::collections::BTreeMap;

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

    pub fn all_hold(all: &[Self], labels: &BTreeMap<String, String>) -> bool {
        all.iter().all(|it| holds(&it.operator, &it.values, labels.get(&it.key)))
    }
}

/// An unknown operator matches nothing.
pub fn holds(operator: &str, values: &[String], actual: Option<&String>) -> bool {
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let order = || Some(number(actual)?.cmp(&number(values.first())?));
    match operator {
        "In" => actual.is_some_and(|actual| values.contains(actual)),
        "NotIn" => actual.is_none_or(|actual| !values.contains(actual)),
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => order().is_some_and(Ordering::is_gt),
        "Lt" => order().is_some_and(Ordering::is_lt),
        _ => false,
    }
}
