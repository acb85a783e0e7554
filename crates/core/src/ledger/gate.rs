//! Why a node with cards takes no pods, or not all.

use std::collections::BTreeSet;

use super::Rejection;
use crate::books::PodUid;
use crate::report::Report;

#[derive(Debug, PartialEq, Eq)]
pub enum Gate {
    Unattended,
    Stuck(String),
    Retiring(BTreeSet<String>),
}

impl Gate {
    /// `None` for a node that is open. `is_up` says whether a pod is a running agent.
    pub fn of(
        Report { pod, retiring, stuck, .. }: &Report,
        is_up: impl Fn(&PodUid) -> bool,
    ) -> Option<Self> {
        match (pod, stuck) {
            (Some(pod), _) if !is_up(pod) => Some(Self::Unattended),
            (_, Some(cause)) => Some(Self::Stuck(cause.clone())),
            _ => (!retiring.is_empty()).then(|| Self::Retiring(retiring.clone())),
        }
    }

    /// For a pod that will ask the node's kubelet for `resources`.
    pub fn against(&self, resources: &[String]) -> Option<Rejection> {
        match self {
            Self::Unattended => Some(Rejection::Unattended),
            Self::Stuck(cause) => Some(Rejection::Stuck { cause: cause.clone() }),
            Self::Retiring(retiring) => {
                let resource = resources.iter().find(|it| retiring.contains(*it))?;
                Some(Rejection::Retiring { resource: resource.clone() })
            }
        }
    }
}
