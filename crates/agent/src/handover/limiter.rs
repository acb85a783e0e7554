//! Gets the limiter into a container, and tells the pod if it did not take hold.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aliquot_devices::HostRoot;
use aliquot_limiter_carrier::{FILE_NAME, NAME_PREFIX};
use aliquot_usage::{CARDS_DIRECTORY, LIMITS_DIRECTORY, Limits, USAGE_FILE};
use kube::Resource;
use kube::runtime::events::EventType;

use crate::cdi::Mount;
use crate::kubelet::checkpoint;
use crate::state::{STATE_DIRECTORY, replace};
use crate::{Agent, publish};

/// Unlike `LD_PRELOAD`, it outlasts a cleared environment. musl does not read it.
const PRELOAD_FILE: &str = "ld.so.preload";

/// `directory` is the token's on the host, which the container has read-only.
pub fn deliver(host: &HostRoot, directory: &Path, limits: &Limits) -> io::Result<Vec<Mount>> {
    let (state, inside) = (Path::new(STATE_DIRECTORY), Path::new(LIMITS_DIRECTORY));
    aliquot_limiter_carrier::install(&host.locate(state))?;
    ensure_file(&host.locate(directory).join(FILE_NAME))?;
    let preload = directory.join(PRELOAD_FILE);
    replace(&host.locate(&preload), format!("{LIMITS_DIRECTORY}/{FILE_NAME}\n").as_bytes())?;
    let mut mounts = vec![
        Mount::read_only(state.join(FILE_NAME), inside.join(FILE_NAME)),
        Mount::read_only(preload, Path::new("/etc").join(PRELOAD_FILE)),
    ];
    let of_cards =
        limits.cards.iter().map(|card| (state, Path::new(CARDS_DIRECTORY).join(&card.id)));
    for (home, name) in of_cards.chain([(directory, USAGE_FILE.into())]) {
        // The file, and the point where it is mounted.
        [home, directory].iter().try_for_each(|it| ensure_file(&host.locate(it).join(&name)))?;
        mounts.push(Mount::bind(home.join(&name), inside.join(&name), "rw"));
    }
    Ok(mounts)
}

/// Empty, and open to whichever user a container runs as. One that is there is in use.
fn ensure_file(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options()
        .append(true)
        .create(true)
        .open(path)?
        .set_permissions(Permissions::from_mode(0o666))
}

#[derive(Default)]
pub struct Inspector {
    /// The running containers that have been looked at, by id.
    seen: HashSet<String>,
}

impl Inspector {
    /// Gives an event to each pod with a new container in which no process has loaded the limiter.
    pub async fn inspect(&mut self, agent: &Agent) -> anyhow::Result<()> {
        let (host, pods) = (&agent.config.host, super::live(agent.pods.state()));
        let mut running = HashSet::new();
        for entry in checkpoint::read(host)?.unwrap_or_default() {
            let was_delivered =
                host.has(Path::new(STATE_DIRECTORY).join(entry.token.as_str()).join(PRELOAD_FILE));
            let Some(pod) = pods.get(&entry.pod).filter(|_| was_delivered) else { continue };
            let statuses = pod
                .status
                .iter()
                .flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
            let status = statuses.flatten().flatten().find(|it| it.name == entry.container);
            let status =
                status.filter(|it| it.state.as_ref().is_some_and(|state| state.running.is_some()));
            let Some((_, id)) = status.and_then(|it| it.container_id.as_ref()?.split_once("://"))
            else {
                continue;
            };
            if !self.seen.contains(id) && lacks_limiter(host, id) {
                let note = format!(
                    "container {:?} is not held to its share, as no program in it has loaded the limiter; a static or musl program cannot, so use an image with glibc",
                    entry.container
                );
                publish::event_about(
                    agent,
                    &pod.object_ref(&()),
                    EventType::Warning,
                    "GPUShareNotEnforced",
                    &note,
                )
                .await?;
            }
            self.seen.insert(id.to_owned());
            running.insert(id.to_owned());
        }
        self.seen = running;
        Ok(())
    }
}

/// A static init with a glibc child is fine, and a container that has just ended says nothing.
fn lacks_limiter(host: &HostRoot, container: &str) -> bool {
    let is_inside = |pid: &String| {
        host.attribute(format!("/proc/{pid}/cgroup")).is_some_and(|it| it.contains(container))
    };
    let inside = host.names("/proc").into_iter().filter(is_inside);
    let mut maps = inside.filter_map(|pid| host.attribute(format!("/proc/{pid}/maps"))).peekable();
    maps.peek().is_some() && maps.all(|maps| !maps.contains(NAME_PREFIX))
}
