//! The token, and the `Allocate` reply that carries it.

use aliquot_cluster::VISIBLE_DEVICES;
use aliquot_usage::{LIMITS_DIRECTORY, LIMITS_FILE};

use crate::kubelet::proto;
use crate::state::STATE_DIRECTORY;

pub const KIND: &str = "aliquot.dev/gpu";

/// The name of one container's CDI device, or one claim's. It is never used twice, and cannot be guessed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Token(String);

impl Token {
    pub fn fresh() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }

    pub fn of_claim(uid: &str) -> anyhow::Result<Self> {
        Self::parse(&uid.replace('-', "")).ok_or_else(|| anyhow::anyhow!("{uid:?} is not a UID"))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_token = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_token.then(|| Self(text.to_owned()))
    }

    pub fn from_cdi_name(name: &str) -> Option<Self> {
        Self::parse(name.strip_prefix(KIND)?.strip_prefix('=')?)
    }

    pub fn cdi_name(&self) -> String {
        format!("{KIND}={}", self.0)
    }

    /// The name of a CDI device that has only the device nodes of one part of a claim.
    pub fn part(&self, at: usize) -> String {
        format!("{}-{at}", self.0)
    }

    pub fn cdi_name_of_part(&self, at: usize) -> String {
        format!("{KIND}={}", self.part(at))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Names the token's spec twice: to the container runtime, and to NVIDIA's runtime for where
/// containerd has CDI off. The spec resets the variable, so that only one of them applies it.
pub fn allocation(token: &Token, with_tripwire: bool) -> proto::Allocation {
    let name = token.cdi_name();
    proto::Allocation {
        envs: [(VISIBLE_DEVICES.to_owned(), name.clone())].into(),
        mounts: if with_tripwire { tripwire() } else { Vec::new() },
        devices: Vec::new(),
        cdi_devices: vec![proto::CdiDevice { name }],
    }
}

/// Two mounts that cannot both be made, as the second needs a mount point inside the read-only
/// first. The spec replaces both. So if nothing applies the spec, the container fails to start
/// rather than run with no card, and the error quotes this path.
fn tripwire() -> Vec<proto::Mount> {
    let mount = |container_path| proto::Mount {
        container_path,
        host_path: format!("{STATE_DIRECTORY}/the-container-runtime-did-not-apply-the-cdi-spec"),
        read_only: true,
    };
    vec![mount(LIMITS_DIRECTORY.to_owned()), mount(format!("{LIMITS_DIRECTORY}/{LIMITS_FILE}"))]
}
