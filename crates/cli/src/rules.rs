//! The flags that override the configuration. `plan` takes the same as the daemons.

use std::num::NonZeroU32;
use std::str::FromStr;

use aliquot_cluster::rules::Rules;
use aliquot_model::{Config, Mib, Packing, Policy, Record};
use clap::Args;
use clap::error::ErrorKind;

/// What the chart gives its pods.
#[derive(Args)]
pub struct Installed {
    /// The configuration as JSON, as the chart writes it. The other flags override it
    #[arg(long, env = Config::NAME, hide_env_values = true, value_name = "JSON", value_parser = Config::decode)]
    config: Option<Config>,
}

impl From<Installed> for Config {
    fn from(Installed { config }: Installed) -> Self {
        config.unwrap_or_default()
    }
}

#[derive(Args)]
pub struct Requests {
    /// Read a resource under another name, as in nvidia.com/gpumem=example.com/gpumem
    #[arg(long, value_name = "RESOURCE=NAME", value_parser = pair::<String>)]
    rename: Vec<(String, String)>,
    /// The MiB in one unit of a memory resource, as in volcano.sh/vgpu-memory=10
    #[arg(long, value_name = "RESOURCE=MIB", value_parser = pair::<NonZeroU32>)]
    memory_factor: Vec<(String, NonZeroU32)>,
    /// Leave this GPU stack's resources to another program
    #[arg(long, value_name = "STACK", value_parser = ["volcano", "tkestack"])]
    leave_out: Vec<String>,
    /// The MiB of each card for a container that asks for nvidia.com/gpu and no memory [default: 0, the whole card]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(..1_000_000))]
    default_memory: Option<u64>,
    /// The percent of each card for a container that has part of its memory, and no nvidia.com/gpucores [default: 0]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    default_cores: Option<u8>,
}

impl Requests {
    /// Exits as for any other bad usage.
    pub fn over(self, mut config: Config) -> Rules {
        let (requests, is_read) =
            (&mut config.requests, |stack| self.leave_out.iter().all(|it| it != stack));
        requests.volcano &= is_read("volcano");
        requests.tkestack &= is_read("tkestack");
        requests.rename.extend(self.rename);
        requests.memory_factors.extend(self.memory_factor);
        requests.default_memory = self.default_memory.map_or(requests.default_memory, Mib);
        requests.default_cores = self.default_cores.unwrap_or(requests.default_cores);
        Rules::new(config).unwrap_or_else(|error| {
            clap::Error::raw(ErrorKind::InvalidValue, format!("{error}\n")).exit()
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
    /// The node labels by which a gang is kept together, the closest first [default: those of the chart]
    #[arg(long, value_name = "LABELS", value_delimiter = ',')]
    gang_topology: Option<Vec<String>>,
}

impl Policies {
    pub fn over(self, mut config: Config) -> Config {
        self.gang_topology.into_iter().for_each(|labels| config.teams.gang_topology = labels);
        let own = Policy { node: self.node_policy, card: self.card_policy, ..Policy::default() };
        Config { placement: own.or(config.placement), ..config }
    }
}
