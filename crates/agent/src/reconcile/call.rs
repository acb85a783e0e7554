//! What the kubelet asks of the agent. It waits for the answer.

use std::collections::BTreeSet;
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceClaim;
use tokio::sync::oneshot;

use crate::container::token::Token;
use crate::discovery::runtime::Runtime;

pub enum Call {
    /// For the containers that hold exactly these slots.
    StartContainer {
        resource: String,
        slots: BTreeSet<String>,
    },
    PrepareClaim(Token, Box<ResourceClaim>),
    UnprepareClaim(Token),
}

/// Where containerd has CDI off, the pod's RuntimeClass must still prove to be NVIDIA's.
pub struct RuntimeCheck {
    pub runtime: Runtime,
    pub class: Option<String>,
}

pub type Verdict = anyhow::Result<Option<RuntimeCheck>>;

pub struct OpenCall {
    pub call: Call,
    pub since: Instant,
    pub caller: oneshot::Sender<Verdict>,
}
