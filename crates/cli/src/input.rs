//! Reads the files that a command is given.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::ensure;

/// `-` is standard input.
pub fn read(path: &Path, most_bytes: u64) -> anyhow::Result<Vec<u8>> {
    let most =
        if most_bytes >> 30 > 0 { (most_bytes >> 30, "GiB") } else { (most_bytes >> 20, "MiB") };
    let too_large = format!("a file can have at most {} {}; split it", most.0, most.1);
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        ensure!(fs::metadata(path)?.len() <= most_bytes, too_large);
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    ensure!(source.take(most_bytes + 1).read_to_end(&mut bytes)? as u64 <= most_bytes, too_large);
    Ok(bytes)
}
