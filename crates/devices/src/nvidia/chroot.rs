//! Runs the host's own programs, in the host's root.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::host::HostRoot;

/// The program's standard output. `root` and `program` are paths as the host sees them.
pub fn run(
    host: &HostRoot,
    root: &Path,
    program: &str,
    arguments: &[&OsStr],
) -> io::Result<Vec<u8>> {
    let root = CString::new(host.locate(root).as_os_str().as_bytes())?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null());
    // SAFETY: between fork and exec it makes two system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            rustix::process::chroot(root.as_c_str())?;
            Ok(rustix::process::chdir(c"/")?)
        });
    }
    let output = command.output()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{}: {}", output.status, complaint.lines().last().unwrap_or(""))))
}
