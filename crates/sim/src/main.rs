//! `aliquot-sim MACHINE -- CMD`

pub mod amd;
pub mod machine;
pub mod mig;
pub mod nvidia;
pub mod tree;

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Context;
use clap::Parser;

/// Runs a command on a simulated GPU machine, without root
#[derive(Parser)]
#[command(name = "aliquot-sim", version)]
struct Arguments {
    /// A machine's JSON file, or a .tar.gz of an AMD machine's sysfs
    machine: PathBuf,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals and the exit status need no passing on.
fn run(Arguments { machine, command }: Arguments) -> anyhow::Result<Infallible> {
    let root = tempfile::tempdir().context("making a directory for the machine")?;
    aliquot_sim::write_root(&machine, root.path(), aliquot_sim::Nodes::Plain)?;
    let (program, arguments) = command.split_first().context("no command")?;
    let mut command = Command::new(program);
    aliquot_sim::attach(command.args(arguments), root.path())?;

    // The command inherits one end of a pipe. However it ends, the other end then closes.
    let (ended, alive) = std::io::pipe()?;
    Command::new("sh")
        .args(["-c", r#"exec 3<&0; { read -r _ <&3; rm -rf "$0"; } &"#])
        .arg(root.path())
        .process_group(0)
        .stdin(ended)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .context("arranging for the machine's files to be removed")?;
    rustix::io::fcntl_setfd(&alive, rustix::io::FdFlags::empty())?;
    Err(command.exec()).with_context(|| format!("running {}", program.display()))
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse());
    eprintln!("aliquot-sim: {error:#}");
    ExitCode::FAILURE
}
