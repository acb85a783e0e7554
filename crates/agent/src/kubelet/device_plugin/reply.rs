//! The `Allocate` reply, which carries a token.

use aliquot_cluster::names::VISIBLE_DEVICES;
use aliquot_devices::files::STATE_DIRECTORY;
use aliquot_usage::{LIMITS_DIRECTORY, LIMITS_FILE};

use crate::container::Token;
use crate::kubelet::proto;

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
pub fn tripwire() -> Vec<proto::Mount> {
    let mount = |container_path| proto::Mount {
        container_path,
        host_path: format!("{STATE_DIRECTORY}/the-container-runtime-did-not-apply-the-cdi-spec"),
        read_only: true,
    };
    vec![mount(LIMITS_DIRECTORY.to_owned()), mount(format!("{LIMITS_DIRECTORY}/{LIMITS_FILE}"))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_tokens_become_file_names() {
        let token = Token::fresh();
        assert_eq!(
            Token::from_cdi_name(&allocation(&token, true).cdi_devices[0].name),
            Some(token)
        );
        for name in ["nvidia.com/gpu=0", "aliquot.dev/gpu=../../../../../../../../etc/cron"] {
            assert_eq!(Token::from_cdi_name(name), None);
        }
    }
}
