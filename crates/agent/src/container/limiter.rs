//! Gets the limiter into a container.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aliquot_devices::HostRoot;
use aliquot_devices::cdi::Mount;
use aliquot_devices::files::{LASTING_DIRECTORY, STATE_DIRECTORY, replace};
use aliquot_limiter_carrier::FILE_NAME;
use aliquot_usage::{CARDS_DIRECTORY, LIMITS_DIRECTORY, Limits, USAGE_FILE};
use rustix::fs::{StatVfsMountFlags, statvfs};

/// Unlike `LD_PRELOAD`, it outlasts a cleared environment. musl does not read it.
pub const PRELOAD_PATH: &str = "/etc/ld.so.preload";
pub const PRELOAD_FILE: &str = "ld.so.preload";

/// A directory of ours that is not mounted `noexec`. The runtime drops that flag for most
/// containers, but the kernel does not let it for one in a user namespace.
pub fn executable_directory(host: &HostRoot) -> Option<&'static str> {
    // Our own mounts keep the flags that the host's had when we started.
    let root = host.locate("/proc/1").join("root");
    let allows_it = |directory: &&str| {
        let nearest = Path::new(directory)
            .ancestors()
            .find_map(|it| statvfs(root.join(it.strip_prefix("/").ok()?)).ok());
        nearest.is_some_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
    };
    [STATE_DIRECTORY, LASTING_DIRECTORY].into_iter().find(allows_it)
}

/// `directory` is the token's on the host, which the container has read-only.
pub fn deliver(host: &HostRoot, directory: &Path, limits: &Limits) -> io::Result<Vec<Mount>> {
    let (state, inside) = (Path::new(STATE_DIRECTORY), Path::new(LIMITS_DIRECTORY));
    let home = Path::new(executable_directory(host).unwrap_or(STATE_DIRECTORY));
    aliquot_limiter_carrier::install(&host.locate(home))?;
    ensure_file(&host.locate(directory).join(FILE_NAME))?;
    let preload = directory.join(PRELOAD_FILE);
    replace(&host.locate(&preload), format!("{LIMITS_DIRECTORY}/{FILE_NAME}\n").as_bytes())?;
    let mut library = Mount::read_only(home.join(FILE_NAME), inside.join(FILE_NAME));
    // From 1.2 on, runc then fails rather than leave it `noexec`.
    library.options.push("exec".to_owned());
    let mut mounts = vec![library, Mount::read_only(preload, PRELOAD_PATH)];
    let of_cards =
        limits.cards.iter().map(|card| (state, Path::new(CARDS_DIRECTORY).join(&card.id)));
    for (home, name) in of_cards.chain([(directory, USAGE_FILE.into())]) {
        // The file, and the point where it is mounted.
        [home, directory].iter().try_for_each(|it| ensure_file(&host.locate(it).join(&name)))?;
        mounts.push(Mount::bind(home.join(&name), inside.join(&name), "rw"));
    }
    crate::container::selinux::label(host, &directory.join(CARDS_DIRECTORY)).map(|()| mounts)
}

/// What the image's own preload file lists, and the container does not get another way, as the
/// value of `LD_PRELOAD` that would load it. `process` is the directory in `/proc` of one of its own.
pub fn hidden_preloads(process: &Path) -> Option<String> {
    let listed = crate::container::ffi::read_hidden(process, Path::new(PRELOAD_PATH)).ok()?;
    let variables = fs::read(process.join("environ")).ok()?;
    let mut variables = variables.split(|it| *it == 0).filter_map(|it| str::from_utf8(it).ok());
    lacking(&listed, variables.find_map(|it| it.strip_prefix("LD_PRELOAD=")).unwrap_or_default())
}

fn lacking(listed: &str, given: &str) -> Option<String> {
    fn names(text: &str) -> impl Iterator<Item = &str> {
        let lines = text.lines().filter_map(|line| line.split('#').next());
        lines.flat_map(|line| line.split([' ', '\t', ':'])).filter(|it| !it.is_empty())
    }
    let lacking: Vec<_> =
        names(listed).filter(|it| names(given).all(|other| other != *it)).collect();
    (!lacking.is_empty()).then(|| names(given).chain(lacking).collect::<Vec<_>>().join(":"))
}

/// Empty, and open to whichever user a container runs as. One that is there is in use.
pub fn ensure_file(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options()
        .append(true)
        .create(true)
        .open(path)?
        .set_permissions(Permissions::from_mode(0o666))
}

#[cfg(test)]
mod tests {
    use crate::container::limiter::lacking;

    #[test]
    fn the_value_to_set_keeps_what_the_container_preloads_already() {
        assert_eq!(
            lacking("# malloc\n/a.so /b.so\n", "/c.so:/b.so").as_deref(),
            Some("/c.so:/b.so:/a.so")
        );
        assert_eq!([lacking("\n", ""), lacking("/a.so\n", "/a.so")], [None, None]);
    }
}
