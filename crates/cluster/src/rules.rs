//! The configuration, with the dialects and the pools that follow from it.

use aliquot_model::Config;

use crate::autoscaling::pool::{BadPool, Pool};
use crate::dialect::set::{BadRequests, Dialects};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub config: Config,
    pub dialects: Dialects,
    pub pools: Vec<Pool>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadConfig {
    #[error(transparent)]
    Requests(#[from] BadRequests),
    #[error(transparent)]
    Pool(#[from] BadPool),
}

impl Rules {
    pub fn new(config: Config) -> Result<Self, BadConfig> {
        let pools = config.autoscaling.pools.iter().map(Pool::new).collect::<Result<_, _>>()?;
        Ok(Self { dialects: Dialects::new(&config.requests)?, pools, config })
    }
}
