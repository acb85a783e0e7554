//! `aliquot run`
//!
//! It becomes the program, so signals, the process id and the exit status are the program's own.
//! A later run clears away this one's two small files.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, io};

use aliquot_model::{Compute, Mib, Quantity};
use aliquot_usage::{
    ALL_MEMORY, ANY_CARD, CARDS_DIRECTORY, CardLimit, LIMITS_DIRECTORY, LIMITS_FILE,
    LIMITS_VARIABLE, Limits,
};
use anyhow::{Context, ensure};
use clap::Args;
use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::output;

/// A program's children can outlive it, and each needs the files when it first calls the driver.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Args)]
pub struct Arguments {
    /// The most memory of each card, for the program and its children together, as in 4Gi
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    memory: Option<Mib>,
    /// The most of each NVIDIA card's time, in percent
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    compute: Option<u8>,
    /// Reserve that compute, as a pod does, and also use time that other runs leave
    #[arg(long, requires = "compute")]
    burst: bool,
    /// Spare time goes to the lowest number first, as with nvidia.com/priority. Without --burst, --compute takes none [default: 1]
    #[arg(long, value_name = "NUMBER", value_parser = priority, allow_negative_numbers = true)]
    priority: Option<u16>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn memory(text: &str) -> Result<Mib, String> {
    let memory = text.parse::<Quantity>().ok().map(Quantity::mebibytes).filter(|it| !it.is_zero());
    memory.ok_or("it is not a size of 1Mi or more; write it as in 4096Mi or 4Gi".into())
}

fn percent(text: &str) -> Result<u8, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (1..=100).contains(it))
        .ok_or("write a whole number from 1 to 100, with no % sign")
}

fn priority(text: &str) -> Result<u16, &'static str> {
    text.parse().map_err(|_| "write a whole number from 0, which is the highest, to 65535")
}

pub fn run(
    Arguments { memory, compute, burst, priority, command }: &Arguments,
) -> anyhow::Result<()> {
    let (program, arguments) = command.split_first().context("name a program")?;
    let mut command = Command::new(program);
    if Path::new(LIMITS_DIRECTORY).join(LIMITS_FILE).exists() {
        output::remark(&format!(
            "this container's limits in {LIMITS_DIRECTORY} apply, and not the flags"
        ));
    } else {
        // Each run has a cap of its own, so the outer one would no longer hold.
        ensure!(
            env::var_os(LIMITS_VARIABLE).is_none(),
            "this is inside another `aliquot run`, whose caps would be lost; give all the flags to the outer one"
        );
        let compute = compute.map(|percent| Compute::from_percent(percent).0);
        let card = CardLimit {
            id: ANY_CARD.to_owned(),
            memory_mib: memory.map_or(ALL_MEMORY, |it| it.0),
            compute_thousandths: compute.unwrap_or(0),
            ceiling_thousandths: compute.filter(|_| !burst),
            priority: *priority,
            ..CardLimit::default()
        };
        let home = env::temp_dir().join(format!("aliquot-{}", rustix::process::geteuid().as_raw()));
        let (library, limits) = set_up(&std::path::absolute(&home)?, &Limits { cards: vec![card] })
            .with_context(|| {
                format!(
                    "{} cannot hold the limiter; set TMPDIR to another directory",
                    home.display()
                )
            })?;
        command.env("LD_PRELOAD", preloads(&library)).env(LIMITS_VARIABLE, limits);
        if is_beyond_reach(program) == Some(true) {
            output::remark(&format!(
                "no cap holds in {} itself, as it is static or built for musl",
                program.display()
            ));
        }
    }
    Err(command.args(arguments).exec()).with_context(|| format!("running {}", program.display()))
}

/// Returns the library and the limits file.
fn set_up(home: &Path, limits: &Limits) -> anyhow::Result<(PathBuf, PathBuf)> {
    ensure!(
        !home.as_os_str().as_bytes().iter().any(|it| b" :".contains(it)),
        "LD_PRELOAD takes no space or colon"
    );
    DirBuilder::new().recursive(true).mode(0o755).create(home)?;
    let owner = fs::symlink_metadata(home)?;
    ensure!(
        owner.uid() == rustix::process::geteuid().as_raw() && owner.mode() & 0o022 == 0,
        "another user can write to it"
    );
    ensure!(!statvfs(home)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    fs::create_dir_all(home.join(CARDS_DIRECTORY))?;
    for entry in fs::read_dir(home)?.flatten().filter(is_abandoned) {
        // Another run may be at it too.
        _ = fs::remove_dir_all(entry.path());
    }

    let own = tempfile::Builder::new()
        .prefix(&format!("run-{}-", process::id()))
        .tempdir_in(home)?
        .keep();
    fs::write(own.join(LIMITS_FILE), limits.to_string())?;
    symlink(home.join(CARDS_DIRECTORY), own.join(CARDS_DIRECTORY))?;
    Ok((aliquot_limiter_carrier::install(home)?, own.join(LIMITS_FILE)))
}

fn is_abandoned(entry: &fs::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    let pid = name.strip_prefix("run-").and_then(|rest| rest.split('-').next());
    let age = || entry.metadata()?.modified()?.elapsed().map_err(io::Error::other);
    pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists())
        && age().is_ok_and(|age| age > KEPT_FOR)
}

/// Ours comes last, so that a profiler before it sees what the program asks for.
fn preloads(library: &Path) -> OsString {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = inherited.as_bytes().split(|it| b" :".contains(it)).map(OsStr::from_bytes);
    let others = others.filter(|it| {
        !it.is_empty() && !it.to_string_lossy().contains(aliquot_limiter_carrier::NAME_PREFIX)
    });
    others.chain([library.as_os_str()]).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// `None` for a script.
fn is_beyond_reach(program: &OsStr) -> Option<bool> {
    let file = File::open(which::which(program).ok()?).ok()?;
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let Some(segment) = elf.segments().iter().find(|it| it.p_type == elf::abi::PT_INTERP) else {
        return Some(true);
    };
    let mut loader = vec![0; usize::try_from(segment.p_filesz).ok()?.min(4096)];
    file.read_exact_at(&mut loader, segment.p_offset).ok()?;
    Some(String::from_utf8_lossy(&loader).contains("ld-musl"))
}

#[cfg(test)]
mod tests {
    use crate::run::memory;
    #[test]
    fn every_size_that_a_refusal_suggests_is_taken() {
        for text in ["4GB", "500m", "3000", "-1"] {
            let refusal = memory(text).unwrap_err();
            let mut sizes =
                refusal.split([' ', ',']).filter(|it| it.starts_with(|c: char| c.is_ascii_digit()));
            assert!(sizes.clone().count() > 0 && sizes.all(|it| memory(it).is_ok()), "{refusal}");
        }
    }
}
