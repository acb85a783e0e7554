//! Which part of a physical card a device is.

use serde::{Deserialize, Serialize};

use crate::{DeviceId, Profile};

/// A share is an amount of any of these, and is in the assignment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub enum Part {
    #[default]
    Whole,
    /// A MIG instance. It has the index and the minor number of its `card`.
    Instance { card: DeviceId, profile: Profile },
    /// One partition of an AMD card, which in SPX mode is all of it.
    Partition(Profile),
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<DeviceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

impl From<Part> for Stored {
    fn from(part: Part) -> Self {
        match part {
            Part::Whole => Self { parent: None, profile: None },
            Part::Instance { card, profile } => Self { parent: Some(card), profile: Some(profile) },
            Part::Partition(profile) => Self { parent: None, profile: Some(profile) },
        }
    }
}

impl TryFrom<Stored> for Part {
    type Error = &'static str;

    fn try_from(Stored { parent, profile }: Stored) -> Result<Self, Self::Error> {
        match (parent, profile) {
            (None, profile) => Ok(profile.map_or(Self::Whole, Self::Partition)),
            (Some(card), Some(profile)) => Ok(Self::Instance { card, profile }),
            (Some(_), None) => Err("a MIG instance has no profile"),
        }
    }
}
