//! The flags that say how requests are read and placed. `plan` takes the same as the daemons.

use std::num::NonZeroU32;
use std::str::FromStr;

use aliquot_core::dialect::{BadCustom, Customs, Dialects, Peer};
use aliquot_core::placement::{Packing, Policy};
use aliquot_core::units::{Compute, Mib};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory};

#[derive(Args)]
pub struct Requests {
    /// Read a resource under another name, as in nvidia.com/gpumem=example.com/gpumem
    #[arg(long, value_name = "RESOURCE=NAME", value_parser = pair::<String>)]
    rename: Vec<(String, String)>,
    /// The MiB in one unit of a memory resource, as in volcano.sh/vgpu-memory=10
    #[arg(long, value_name = "RESOURCE=MIB", value_parser = pair::<NonZeroU32>)]
    memory_factor: Vec<(String, NonZeroU32)>,
    /// Leave this peer's resources to another program
    #[arg(long, value_name = "PEER", value_parser = PossibleValuesParser::new(["volcano", "tkestack"])
        .map(|name| if name == "volcano" { Peer::Volcano } else { Peer::Tkestack }))]
    leave_out: Vec<Peer>,
    /// The MiB of each card for a container that asks for nvidia.com/gpu and no memory. 0 is the whole card
    #[arg(long, default_value_t = 0, value_name = "MIB", value_parser = clap::value_parser!(u64).range(..1_000_000))]
    default_memory: u64,
    /// The percent of each card for a container that has part of its memory, and no nvidia.com/gpucores
    #[arg(long, default_value_t = 0, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    default_cores: u8,
}

impl Requests {
    pub fn read(self) -> Result<Dialects, BadCustom> {
        Dialects::new(&Customs {
            left_out: self.leave_out,
            renames: self.rename,
            memory_factors: self.memory_factor,
            default_memory: Some(Mib(self.default_memory)),
            default_compute: Compute::from_percent(self.default_cores),
        })
    }

    /// Exits as for any other bad usage.
    pub fn dialects(self) -> Dialects {
        self.read().unwrap_or_else(|error| {
            crate::Cli::command().error(clap::error::ErrorKind::InvalidValue, error).exit()
        })
    }
}

fn pair<T: FromStr<Err: ToString>>(text: &str) -> Result<(String, T), String> {
    let (resource, value) = text.split_once('=').ok_or("it needs an =")?;
    Ok((resource.to_owned(), value.parse().map_err(|error: T::Err| error.to_string())?))
}

#[derive(Args)]
pub struct Policies {
    /// binpack or spread over nodes, for pods that name no policy. Left out, they go by headroom
    #[arg(long, value_name = "POLICY")]
    node_policy: Option<Packing>,
    /// The same over the cards of a node
    #[arg(long, value_name = "POLICY")]
    card_policy: Option<Packing>,
}

impl From<Policies> for Policy {
    fn from(Policies { node_policy: node, card_policy: card }: Policies) -> Self {
        Self { node, card, ..Self::default() }
    }
}
