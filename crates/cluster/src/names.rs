//! The variables and keys that several of Aliquot's parts must agree on.

/// The variable from which NVIDIA's container runtime learns what to give a container.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// As in HAMi, `nvidia.com/priority` becomes this variable, which a container may also set itself.
pub const TASK_PRIORITY: &str = "CUDA_TASK_PRIORITY";

/// Carries a token to an agent through the API server's proxy, which drops `Authorization`.
pub const TOKEN_HEADER: &str = "x-aliquot-token";

/// The settings' key in the chart's ConfigMap.
pub const SETTINGS_KEY: &str = "gpus.yaml";

pub(crate) const UTILIZATION_POLICY: &str = "GPU_CORE_UTILIZATION_POLICY";

/// The kube-scheduler profile that leaves a pod's claims to Aliquot.
pub const CLAIMS_PROFILE: &str = "aliquot-claims";
