//! Gets the limiter into a container.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aliquot_devices::HostRoot;
use aliquot_limiter_carrier::FILE_NAME;
use aliquot_usage::{CARDS_DIRECTORY, LIMITS_DIRECTORY, Limits, USAGE_FILE};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::cdi::Mount;
use crate::state::{LASTING_DIRECTORY, STATE_DIRECTORY, replace};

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
    super::selinux::label(host, &directory.join(CARDS_DIRECTORY)).map(|()| mounts)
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
