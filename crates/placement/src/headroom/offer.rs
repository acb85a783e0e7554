//! What cards are worth to the pods that are yet to come.

use std::ops::{Add, Sub};

/// What some cards offer to future pods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Offer {
    /// In cards.
    pub idle: f32,
    pub gaps: f32,
    /// What the pods that fill the gaps will need of the host.
    pub cpu: f32,
    pub memory: f32,
}

impl Offer {
    fn with(self, other: Self, sign: f32) -> Self {
        Self {
            idle: self.idle + sign * other.idle,
            gaps: self.gaps + sign * other.gaps,
            cpu: self.cpu + sign * other.cpu,
            memory: self.memory + sign * other.memory,
        }
    }
}

impl Add for Offer {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.with(other, 1.0)
    }
}

impl Sub for Offer {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.with(other, -1.0)
    }
}
