//! Why nothing holds a running container to its share.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unenforced {
    #[error("its namespace is one of gpus.uncappedNamespaces")]
    Exempt,
    #[error("it was started without the limiter, before its share could be capped")]
    Undelivered,
    #[error("no program in it has loaded the limiter")]
    Unloaded,
    #[error("its limits were removed from the host, and cannot be put back: {0}")]
    Lost(String),
    #[error("it has the cards that its claim had for a pod that was deleted by force")]
    StaleClaim,
}

impl Unenforced {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Exempt => {
                "if that is not meant, take the namespace off the list and delete the pod"
            }
            Self::Unloaded => "a static or musl program cannot load it, so use an image with glibc",
            Self::Undelivered | Self::Lost(_) | Self::StaleClaim => "delete the pod",
        }
    }

    /// The other is no news to the pod's owner.
    pub fn needs_event(&self) -> bool {
        *self != Self::Exempt
    }

    /// Whether all that is missing is the limiter.
    pub fn is_of_limiter(&self) -> bool {
        matches!(self, Self::Undelivered | Self::Unloaded)
    }
}
