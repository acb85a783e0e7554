//! The driver's pools of memory, and where each takes its own from.

use crate::ffi::driver;
use crate::ffi::types::{Device, Handle, Location};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    OfStreams(Handle),
    /// All the graphs of a card draw on one.
    OfGraphs(Device),
}

impl Pool {
    /// Even to read a pool spoils an open capture.
    pub fn reserved(self) -> Option<u64> {
        driver::beside_captures(|| match self {
            Self::OfStreams(pool) => driver::pool_attribute(pool, 5),
            Self::OfGraphs(device) => driver::graph_attribute(device, 2),
        })
    }

    pub fn trim(self) {
        driver::beside_captures(|| match self {
            Self::OfStreams(pool) => driver::trim_pool(pool, 0),
            Self::OfGraphs(device) => driver::trim_graphs(device),
        });
    }
}

/// Whose memory a pool of streams hands out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Card(Device),
    /// Its location is only a preference.
    Managed,
    Host,
}

impl Home {
    pub fn new(kind: u32, location: Location) -> Self {
        const MANAGED: u32 = 2;
        if kind == MANAGED {
            Self::Managed
        } else {
            location.device().map_or(Self::Host, Self::Card)
        }
    }

    pub fn card(self) -> Option<Device> {
        if let Self::Card(device) = self { Some(device) } else { None }
    }
}
