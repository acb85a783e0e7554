//! The flags that say how requests are read and placed. `plan` takes the same as the daemons.

use std::num::NonZeroU32;
use std::str::FromStr;

use aliquot_core::dialect::{BadCustom, Customs, Dialects, Peer};
use aliquot_core::placement::{Packing, Policy};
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
}

impl Requests {
    pub fn read(self) -> Result<Dialects, BadCustom> {
        let Self { rename: renames, memory_factor: memory_factors, leave_out: left_out } = self;
        Dialects::new(&Customs { left_out, renames, memory_factors })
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
