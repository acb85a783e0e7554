//! The agent's files on the host.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// A reboot clears it.
pub const STATE_DIRECTORY: &str = "/run/aliquot";

/// A reboot does not.
pub const LASTING_DIRECTORY: &str = "/var/lib/aliquot";

/// Atomic, and leaves an equal file alone, because each write wakes whoever watches it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    // Or a power cut could leave an empty file under the name.
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|error| error.error)
}

/// `None` where there is no such file.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
