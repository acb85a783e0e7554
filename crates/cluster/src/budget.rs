//! What a PodDisruptionBudget covers and allows.

use aliquot_placement::preemption::Budget;
use itertools::Itertools;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::{Selector, SelectorExt};

/// A pod's labels, packed into one string: as a map they would be half of all that is kept of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    /// The API server allows it in no key or value.
    const SEPARATOR: &str = "\0";

    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(pairs.into_iter().flat_map(<[_; 2]>::from).join(Self::SEPARATOR).into())
    }

    pub fn meet(&self, selector: &Selector) -> bool {
        selector.matches(&self.0.split(Self::SEPARATOR).map(String::from).tuples().collect())
    }
}

/// `None` for one with no selector, which covers no pod.
pub fn read(budget: &PodDisruptionBudget) -> Option<(Selector, Budget)> {
    let selector = budget.spec.as_ref()?.selector.clone()?.try_into().ok()?;
    // The API server allows no eviction by a status that is out of date.
    let status = budget.status.as_ref();
    let status = status.filter(|it| it.observed_generation >= budget.metadata.generation);
    let allowed = status.and_then(|it| usize::try_from(it.disruptions_allowed).ok());
    Some((selector, Budget { allowed: allowed.unwrap_or(0) }))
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
