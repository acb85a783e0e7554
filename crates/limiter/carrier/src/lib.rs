//! The limiter as a shared library, for the agent and `aliquot run` to write out.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/liblimiter.so"));

pub const NAME_PREFIX: &str = "aliquot-limiter";

/// That of each library that follows its limits as they change. Those of earlier releases do not.
pub const LIVE_PREFIX: &str = "aliquot-limiter-live-";

/// It is made from the content, so that no version replaces another.
pub const FILE_NAME: &str = concat!("aliquot-limiter-live-", env!("LIMITER_DIGEST"), ".so");

/// Writes the library into `directory`, unless it is there: running programs have it mapped.
pub fn install(directory: &Path) -> io::Result<PathBuf> {
    let path = directory.join(FILE_NAME);
    if path.exists() {
        return Ok(path);
    }
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(LIBRARY)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o555))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(&path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(path),
    }
}
