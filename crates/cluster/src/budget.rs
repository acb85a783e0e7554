//! What a PodDisruptionBudget allows.

use aliquot_core::preemption::Budget;
use aliquot_core::requirement::Requirement;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;

/// `None` for one with no selector, which covers no pod.
pub fn read(budget: &PodDisruptionBudget) -> Option<Budget> {
    let selector = budget.spec.as_ref()?.selector.as_ref()?;
    let labels = selector.match_labels.iter().flatten();
    let labels =
        labels.map(|(key, it)| Requirement::new(key, "In", Some(std::slice::from_ref(it))));
    let terms = selector.match_expressions.iter().flatten();
    let terms = terms.map(|it| Requirement::new(&it.key, &it.operator, it.values.as_deref()));
    // The API server allows no eviction by a status that is out of date.
    let status = budget.status.as_ref();
    let status = status.filter(|it| it.observed_generation >= budget.metadata.generation);
    let allowed = status.and_then(|it| usize::try_from(it.disruptions_allowed).ok());
    Some(Budget { selector: labels.chain(terms).collect(), allowed: allowed.unwrap_or(0) })
}
