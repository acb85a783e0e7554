//! `aliquot label`, with the flags of the two programs that it stands in for.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use aliquot_devices::HostRoot;
use aliquot_labeller::labels::amd;
use aliquot_labeller::{Cluster, Job, gfd};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Subcommand};

use crate::{daemons, output};

#[derive(Subcommand)]
pub enum Labeller {
    /// Be NVIDIA's GPU Feature Discovery
    #[command(disable_help_flag = true)]
    Nvidia(Flags),
    /// Be AMD's node labeller
    #[command(disable_help_flag = true)]
    Amd(Flags),
}

#[derive(Args)]
pub struct Flags {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Labeller {
    /// The labeller that the binary is, when it is called by that program's name.
    pub fn from_program_name() -> Option<Self> {
        let mut words = env::args_os();
        let (program, flags) = (PathBuf::from(words.next()?), Flags { words: words.collect() });
        match program.file_name()?.to_str()? {
            "gpu-feature-discovery" => Some(Self::Nvidia(flags)),
            "k8s-node-labeller" => Some(Self::Amd(flags)),
            _ => None,
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Nvidia(flags) => nvidia(flags),
            Self::Amd(flags) => amd(flags),
        }
    }
}

fn nvidia(flags: Flags) -> anyhow::Result<()> {
    let options = gfd::SETTINGS.iter().map(|setting| {
        let (name, default) = (setting.names[0], setting.default);
        let mut help = setting.help.to_owned();
        help.extend((!default.is_empty()).then(|| format!(" [default: {default}]")));
        help.extend(setting.variables.iter().map(|variable| format!(" [env: {variable}]")));
        let is_switch = default.parse::<bool>().is_ok();
        if is_switch { switch(name) } else { valued(name) }.aliases(&setting.names[1..]).help(help)
    });
    let matches = parse(Command::new("aliquot label nvidia").args(options), flags);
    let given = |name: &'static str| Some((name, matches.get_one::<String>(name)?.clone()));
    let given: BTreeMap<_, _> =
        gfd::SETTINGS.iter().filter_map(|setting| given(setting.names[0])).collect();
    run(&matches, |host| gfd::job(host, &given))
}

fn amd(flags: Flags) -> anyhow::Result<()> {
    let kinds =
        amd::KINDS.map(|kind| switch(kind).help(format!("Write the amd.com/gpu.{kind} labels")));
    // The misspelling is how AMD's own README printed it.
    let command = Command::new("aliquot label amd")
        .args(kinds)
        .mut_arg("driver-src-version", |it| it.alias("driveri-src-version"));
    let logging = ["logtostderr", "alsologtostderr"].map(switch).into_iter();
    let logging = logging.chain(
        [
            "v",
            "vmodule",
            "stderrthreshold",
            "log_dir",
            "log_link",
            "logbuflevel",
            "log_backtrace_at",
        ]
        .map(valued),
    );
    let command = command
        .args(logging.map(|flag| flag.hide(true)))
        .arg(valued("kubeconfig").help("For use outside a cluster"));
    let matches = parse(
        command.after_help("The node's name comes from DS_NODE_NAME, or else /labeller/hostname."),
        flags,
    );

    let named = [env::var("DS_NODE_NAME").ok(), fs::read_to_string("/labeller/hostname").ok()];
    let node_name =
        named.iter().flatten().map(|name| name.trim().to_owned()).find(|name| !name.is_empty());
    let kubeconfig = matches.get_one::<String>("kubeconfig").map(PathBuf::from);
    let cluster =
        Cluster { kubeconfig, node_name: node_name.ok_or("no node name; set DS_NODE_NAME") };
    let kinds: Vec<_> = amd::KINDS.into_iter().filter(|kind| is_on(&matches, kind)).collect();
    run(&matches, |host| {
        Ok(aliquot_labeller::amd_job(host.clone(), kinds.clone(), cluster.clone()))
    })
}

fn run(
    matches: &ArgMatches,
    load: impl Fn(&HostRoot) -> anyhow::Result<Job>,
) -> anyhow::Result<()> {
    let host = crate::host::host(
        matches.get_one::<String>("host-root").map_or("/", String::as_str).as_ref(),
    )?;
    if !is_on(matches, "dry-run") {
        return daemons::on_one_thread(aliquot_labeller::run(|| load(&host)));
    }
    let labels = (load(&host)?.read)()?;
    labels.notes.iter().for_each(|note| output::remark(note));
    Ok(output::lines(labels.lines())?)
}

fn valued(name: &'static str) -> Arg {
    Arg::new(name).long(name).value_name("VALUE").allow_hyphen_values(true)
}

fn switch(name: &'static str) -> Arg {
    let check =
        |text: &str| gfd::parse_switch(text).map(|_| text.to_owned()).ok_or("write true or false");
    let flag = Arg::new(name).long(name).value_name("BOOL").num_args(0..=1).require_equals(true);
    flag.default_missing_value("true").value_parser(check)
}

fn is_on(matches: &ArgMatches, name: &str) -> bool {
    matches.get_one::<String>(name).and_then(|text| gfd::parse_switch(text)).unwrap_or(false)
}

/// As Go does: one dash is as good as two, the last of a flag wins, and the first word that is
/// not a flag ends them.
fn parse(command: Command, Flags { words }: Flags) -> ArgMatches {
    let command = command
        .version(env!("CARGO_PKG_VERSION"))
        .args_override_self(true)
        .disable_help_flag(true)
        .arg(Arg::new("help").long("help").alias("h").action(ArgAction::Help).help("Print help"))
        .arg(switch("dry-run").help("Print the labels once, and write nothing"))
        .arg(
            valued("host-root")
                .env("ALIQUOT_HOST_ROOT")
                .help("Where the host's file system is mounted"),
        );
    let takes_next_word = |name: &str| {
        let is_named = |flag: &&Arg| {
            flag.get_id() == name || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
        };
        command.get_arguments().find(is_named).is_some_and(Arg::is_allow_hyphen_values_set)
    };
    let (mut words, mut spelt) = (words.into_iter(), vec![OsString::from(command.get_name())]);
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let name =
            text.strip_prefix("--").or(text.strip_prefix('-')).filter(|name| !name.is_empty());
        let Some(name) = name else {
            output::remark(&format!(
                "ignored {text:?} and all after it; a switch is written -flag or -flag=false"
            ));
            break;
        };
        spelt.push(format!("--{name}").into());
        spelt.extend(words.by_ref().take(takes_next_word(name).into()));
    }
    command.get_matches_from(spelt)
}
