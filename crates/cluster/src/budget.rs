//! What a PodDisruptionBudget covers and allows.

use aliquot_placement::room::Budget;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::Selector;

/// `None` for one with no selector, which covers no pod.
pub fn read(budget: &PodDisruptionBudget) -> Option<(Selector, Budget)> {
    let selector = budget.spec.as_ref()?.selector.clone()?.try_into().ok()?;
    // The API server allows no eviction by a status that is out of date.
    let status = budget.status.as_ref();
    let status = status.filter(|it| it.observed_generation >= budget.metadata.generation);
    let allowed = status.and_then(|it| usize::try_from(it.disruptions_allowed).ok());
    Some((selector, Budget { allowed: allowed.unwrap_or(0) }))
}
