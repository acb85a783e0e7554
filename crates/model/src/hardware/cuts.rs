//! The MIG instances that an agent has cut. It destroys no others.

use serde::{Deserialize, Serialize};

use crate::{DeviceId, Place, Record, Uid};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    pub card: DeviceId,
    #[serde(flatten)]
    pub place: Place,
    /// No other pod ever gets it.
    pub pod: Uid,
}

/// An entry is written before its instance is cut, and stays until the instance is gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cuts {
    /// The kernel's id of the boot. No instance outlasts it, and the same places may then be others'.
    pub boot: String,
    /// Nor does one outlast the driver.
    #[serde(default, rename = "driverLoad", skip_serializing_if = "Option::is_none")]
    pub driver_load: Option<u64>,
    pub instances: Vec<Cut>,
}

impl Cuts {
    pub fn note_driver_load(&mut self, load: u64) {
        if self.driver_load.replace(load).is_some_and(|before| before != load) {
            self.instances.clear();
        }
    }
}

impl Record for Cuts {
    const NAME: &'static str = "mig.json";
    const VERSION: u32 = 1;
}
