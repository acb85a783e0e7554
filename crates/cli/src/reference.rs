//! Makes `docs/reference.md` from the code, and fails when the file is out of date.

use std::fmt::Write;
use std::{env, fs};

use aliquot_model::Check;
use clap::{Arg, Command, CommandFactory};
use strum::{EnumMessage, VariantArray};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn table(title: &str, header: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    let cell = |text: String| text.replace('|', "\\|").replace('\n', " ");
    let rows: String = rows
        .into_iter()
        .map(|(name, it)| format!("| `{}` | {} |\n", cell(name), cell(it)))
        .collect();
    if rows.is_empty() {
        format!("\n{title}\n")
    } else {
        format!("\n{title}\n\n| {header} | |\n|---|---|\n{rows}")
    }
}

fn flag(arg: &Arg) -> (String, String) {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let choices: Vec<_> =
        arg.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
    if arg.get_action().takes_values() && !choices.is_empty() {
        write!(help, " [{}]", choices.join(", ")).unwrap();
    }
    if let Some(default) =
        arg.get_default_values().first().filter(|_| arg.get_action().takes_values())
    {
        write!(help, " [default: {}]", default.display()).unwrap();
    }
    if let Some(variable) = arg.get_env() {
        write!(help, " [env: {}]", variable.display()).unwrap();
    }
    (
        format!("{}{arg}", arg.get_short().map(|it| format!("-{it}, ")).unwrap_or_default()),
        help.trim().to_owned(),
    )
}

fn command(command: &Command) -> String {
    let is_own = |arg: &&Arg| arg.get_id() != "help" && arg.get_help_heading() != Some("Cluster");
    let name = command.get_name();
    let mut title = format!("### aliquot {name}\n\n{}.", command.get_about().unwrap());
    for part in command.get_subcommands().map(Command::get_name).filter(|it| *it != "help") {
        write!(title, "\n`aliquot {name} {part} --help` lists its flags.").unwrap();
    }
    table(&title, "Argument", command.get_arguments().filter(is_own).map(flag))
}

#[test]
fn the_reference_is_what_the_code_says() {
    let mut cli = crate::Cli::command();
    cli.build();
    let shown = cli.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    let access = cli
        .find_subcommand("top")
        .unwrap()
        .get_arguments()
        .filter(|it| it.get_help_heading() == Some("Cluster"));
    let checks = Check::VARIANTS.iter().filter(|it| **it != Check::Other);
    let scheduler = aliquot_scheduler::Metrics::default().text();
    let scheduler = scheduler
        .lines()
        .filter_map(|line| line.strip_prefix("# HELP ")?.trim_end_matches('.').split_once(' '));
    let pair = |(name, help): (&str, &str)| (name.to_owned(), help.to_owned());
    let text = [
        "# Reference\n\nA test makes this page from the code. After a change, run `UPDATE_DOCS=1 cargo test reference`.\n\
         [`values.yaml`](../charts/aliquot/values.yaml) is the reference of the chart.\n".to_owned(),
        table("## Commands\n\nThe exit status is 0, 1 for a failure or bad input, and 2 for bad usage. Those that ask a cluster take:", "Flag", access.map(flag)),
        shown.map(command).collect(),
        table("## What doctor checks", "Check", checks.map(|it| pair((&it.to_string(), it.get_documentation().unwrap())))),
        table("## The agent's metrics", "Metric", aliquot_agent::publish::metrics::catalogue().map(pair)),
        table("## The scheduler's metrics", "Metric", scheduler.map(pair)),
    ]
    .concat();
    let file = format!("{PROJECT}/docs/reference.md");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&file, &text).unwrap();
    }
    assert!(fs::read_to_string(&file).unwrap() == text, "run `UPDATE_DOCS=1 cargo test reference`");
}
