//! Running other programs, with errors that say which one failed and how.

use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// Goes straight to standard error, where the test harness cannot capture it.
pub fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "==> {text}");
}

pub fn is_installed(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success())
}

pub trait Run {
    /// Lets its output through.
    fn show(&mut self) -> anyhow::Result<()>;
    /// Returns its standard output. Its standard error goes into the error, if it fails.
    fn read(&mut self) -> anyhow::Result<String>;
    fn feed(&mut self, input: &str) -> anyhow::Result<&mut Self>;
}

impl Run for Command {
    fn show(&mut self) -> anyhow::Result<()> {
        let status = self.status().with_context(|| format!("running {}", spelt(self)))?;
        ensure!(status.success(), "{} failed ({status})", spelt(self));
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<String> {
        let output = self.output().with_context(|| format!("running {}", spelt(self)))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed: {}", spelt(self), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn feed(&mut self, input: &str) -> anyhow::Result<&mut Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        Ok(self.stdin(Stdio::from(file)))
    }
}

fn spelt(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}
