//! What `aliquot doctor` reports, whether it looked itself or asked an agent.

use serde::{Deserialize, Serialize};

use crate::{Device, Health, Problem};

pub const REMOVE_RIVAL: &str = "take it off these nodes, as docs/migration/README.md says; under the GPU Operator, set devicePlugin.enabled=false";

/// Each one's comment is its line in the reference.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumMessage,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    /// Kubernetes is too old, or the parts of Aliquot are of different versions
    Version,
    /// No replica of the scheduler is ready, or pods wait for one that is gone
    Scheduler,
    /// The webhook does not answer, or does not route a GPU pod
    Webhook,
    /// A node with cards has no working agent or device plugin
    Agent,
    /// A driver is missing or silent, or a device node is missing
    Driver,
    /// Nothing says which of NVIDIA's files a container needs
    Toolkit,
    /// The container runtime is not supported, or does not answer
    Runtime,
    /// The container runtime ignores CDI
    Cdi,
    /// Pods need a RuntimeClass, and the chart names none that exists
    RuntimeClass,
    /// A container that asks for no GPU can open one
    VisibleDevices,
    /// Nothing holds a running container to its share
    Unenforced,
    /// The `gpus` values cannot be applied, or name a node or a card that does not exist
    Settings,
    /// Cards are in `dra` mode, and the cluster lacks DRA or its consumable capacity
    Dra,
    /// Another device plugin offers the GPUs
    RivalPlugin,
    /// Another stack is gone, and its webhook or its notes on a Node are not
    Leftover,
    /// Another scheduler can send GPU pods to Aliquot's nodes
    OtherScheduler,
    /// A kubelet has a Topology Manager policy
    TopologyManager,
    /// A card is unhealthy, or cordoned
    Card,
    /// GPUs are idle, and their node has too little CPU or memory left for a pod to use them
    Stranded,
    /// An autoscaler runs, and no pool is named that it could grow for waiting shares
    Autoscaler,
    /// A record cannot be read, or a pod holds cards by no record
    Record,
    /// One that a later version knows
    #[serde(other)]
    Other,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// GPU pods fail or wait for it.
    Problem,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    pub cause: String,
    pub remedy: String,
}

impl Check {
    pub fn problem(self, cause: impl ToString, remedy: impl ToString) -> Finding {
        let (cause, remedy) = (cause.to_string(), remedy.to_string());
        Finding { severity: Severity::Problem, check: self, cause, remedy }
    }

    pub fn warning(self, cause: impl ToString, remedy: impl ToString) -> Finding {
        Finding { severity: Severity::Warning, ..self.problem(cause, remedy) }
    }

    /// `otherwise` is the remedy for a problem that has none of its own.
    pub fn found(self, Problem { cause, remedy }: &Problem, otherwise: &str) -> Finding {
        self.problem(cause, remedy.as_deref().unwrap_or(otherwise))
    }
}

impl Finding {
    pub fn only_warning_if(self, is_mild: bool) -> Self {
        Self { severity: if is_mild { Severity::Warning } else { self.severity }, ..self }
    }

    /// `None` for a healthy card, and for one whose fault is among its node's `findings`.
    pub fn of_card(device: &Device, findings: &[Self]) -> Option<Self> {
        let Health::Unhealthy { reason, problem } = &device.health else { return None };
        let mut problem = problem.clone().map_or(Problem::without_remedy(reason), |it| *it);
        problem.cause =
            format!("{} card {} takes no pods: {}", device.vendor, device.index.0, problem.cause);
        let finding = Check::Card.found(&problem, "wait, and see the Node's events");
        let is_new = findings.iter().all(|known| !reason.starts_with(&known.cause));
        is_new.then_some(finding)
    }
}
