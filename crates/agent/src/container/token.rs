//! What ties the kubelet's record of a container, or a claim, to its files on the host.

use aliquot_model::Uid;

pub const KIND: &str = "aliquot.dev/gpu";

/// The name of one container's CDI device, or one claim's. It is never used twice, and cannot be guessed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    /// What its holder goes by in the node's account, if that is no pod.
    pub fn uid(&self) -> Uid {
        Uid(self.as_str().into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
