//! One term of a selector of quota scopes or of nodes, which a label selector cannot express.

use std::cmp::Ordering;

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
