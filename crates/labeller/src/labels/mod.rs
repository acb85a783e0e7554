//! Node labels: those of NVIDIA's and AMD's labellers, byte for byte, and Aliquot's own.

pub mod amd;
pub mod mig;
pub mod neutral;
pub mod nvidia;
pub mod presumed;
pub mod set;
#[cfg(test)]
mod tests;

use aliquot_model::{MigStrategy, Vendor};
use set::Labels;

/// Whether any part of Aliquot writes this key.
pub fn is_ours(key: &str) -> bool {
    neutral::owns(key) || Vendor::ALL.into_iter().any(|vendor| is_of_vendor(key, vendor))
}
/// Those of one vendor's labeller, as the agent writes them.
pub fn of_vendor(facts: &aliquot_devices::Facts, strategy: MigStrategy) -> Labels {
    match facts {
        // It fails only for MPS, which the agent never configures.
        aliquot_devices::Facts::Nvidia(facts) => {
            nvidia::labels(facts, strategy, &Default::default()).unwrap_or_default()
        }
        aliquot_devices::Facts::Amd(facts) => amd::labels(facts, &amd::KINDS),
    }
}

/// Whether the vendor's labeller writes this key.
pub fn is_of_vendor(key: &str, vendor: Vendor) -> bool {
    match vendor {
        Vendor::Nvidia => nvidia::owns(key),
        Vendor::Amd => amd::owns(key),
    }
}
