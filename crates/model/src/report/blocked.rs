//! Why a node with cards takes no pods, or not all. Users read these in pod events.

use std::collections::BTreeSet;

use crate::{NodeReport, Problem, RecordError, Uid};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.for_tenants())]
pub enum Blocked {
    Unreadable(RecordError),
    Unaccounted {
        pod: String,
    },
    NoAgent,
    Stuck(String),
    /// Only for the pods that ask for these resources.
    Retiring(BTreeSet<String>),
    /// Only for the pods that have claims.
    NoClaims,
}

impl Blocked {
    /// `None` for a node that is open. `is_up` says whether a pod is a running agent.
    pub fn by_report(
        NodeReport { pod, retiring, stuck, .. }: &NodeReport,
        is_up: impl Fn(&Uid) -> bool,
    ) -> Option<Self> {
        match (pod, stuck) {
            (Some(pod), _) if !is_up(pod) => Some(Self::NoAgent),
            (_, Some(cause)) => Some(Self::Stuck(cause.clone())),
            _ => (!retiring.is_empty()).then(|| Self::Retiring(retiring.clone())),
        }
    }

    /// A node that is only described has no agent to say that it serves them.
    pub fn to_claims(report: &NodeReport) -> Option<Self> {
        (report.pod.is_some() && !report.serves_claims).then_some(Self::NoClaims)
    }

    /// For a pod that will ask the node's kubelet for `resources`.
    pub fn against(&self, resources: &[String]) -> Option<Self> {
        let Self::Retiring(retiring) = self else { return Some(self.clone()) };
        Some(Self::Retiring([resources.iter().find(|it| retiring.contains(*it))?.clone()].into()))
    }

    fn for_tenants(&self) -> Problem {
        match self {
            Self::Unaccounted { .. } => Problem::new(
                "a pod may be using any GPU of the node, as no record says which it has",
                "`aliquot doctor` names it to an operator",
            ),
            other => other.problem(),
        }
    }

    /// Unlike its text, this may name a pod of any namespace.
    pub fn problem(&self) -> Problem {
        match self {
            Self::Unreadable(error) => {
                let Problem { cause, remedy } = error.problem();
                Problem { cause: format!("node's {cause}"), remedy }
            }
            Self::Unaccounted { pod } => Problem::new(
                format!(
                    "pod {pod} may be using any GPU of the node, as no record says which it has"
                ),
                "let it end or delete it",
            ),
            Self::NoAgent => Problem::without_remedy("node's Aliquot agent is not running"),
            Self::NoClaims => Problem::new(
                "node does not serve claims",
                "it needs a kubelet of 1.34 or later, and CDI in its container runtime",
            ),
            Self::Stuck(cause) => Problem::without_remedy(format!(
                "node's Aliquot agent cannot prepare containers: {cause}"
            )),
            Self::Retiring(all) => Problem::new(
                format!(
                    "node's kubelet would fail a pod that asks for {}, until it has forgotten the plugin that served it",
                    itertools::join(all, " or ")
                ),
                "that takes five minutes",
            ),
        }
    }
}
