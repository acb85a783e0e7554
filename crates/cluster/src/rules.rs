//! The configuration, with the dialects that follow from it.

use aliquot_model::Config;

use crate::dialect::set::{BadRequests, Dialects};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub config: Config,
    pub dialects: Dialects,
}

impl Rules {
    pub fn new(config: Config) -> Result<Self, BadRequests> {
        Ok(Self { dialects: Dialects::new(&config.requests)?, config })
    }
}
