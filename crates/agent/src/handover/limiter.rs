//! Gets the limiter into a container, and tells the pod if it did not take hold.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aliquot_cluster::{claim, pod};
use aliquot_devices::HostRoot;
use aliquot_limiter_carrier::{FILE_NAME, NAME_PREFIX};
use aliquot_usage::{CARDS_DIRECTORY, LIMITS_DIRECTORY, Limits, USAGE_FILE};
use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::runtime::events::EventType;

use super::claims;
use crate::cdi::Mount;
use crate::state::{STATE_DIRECTORY, replace};
use crate::{Agent, events};

/// Unlike `LD_PRELOAD`, it outlasts a cleared environment. musl does not read it.
const PRELOAD_FILE: &str = "ld.so.preload";

/// Such a file has the id that a container was last inspected under, so that a new agent repeats no event.
const INSPECTED_PREFIX: &str = "inspected-";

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

/// Gives an event to each pod with a new container that is not held to its share.
pub async fn inspect_limiters(agent: &Agent) -> anyhow::Result<()> {
    let (host, tenants) = (&agent.config.host, agent.tenants()?);
    let by_slots =
        tenants.own().map(|it| (&it.token, &tenants.pods[&it.pod], &*it.container, None));
    let mut containers: Vec<_> = by_slots.collect();
    for (token, claim, pod) in tenants.claimants() {
        let uses = claim::uses_of(pod, claim).into_iter();
        containers.extend(uses.map(|it| (token, pod, it.container, Some(claim))));
    }
    for (token, pod, container, claim) in containers {
        let directory = host.locate(STATE_DIRECTORY).join(token.as_str());
        let has_limiter = directory.join(PRELOAD_FILE).exists();
        let inspected = directory.join(format!("{INSPECTED_PREFIX}{}-{container}", pod::uid(pod)));
        let is_new = |id: &&str| !fs::read_to_string(&inspected).is_ok_and(|last| last == *id);
        let is_due = has_limiter || claim.is_some() && directory.exists();
        let Some(id) = running_id(pod, container).filter(|_| is_due).filter(is_new) else {
            continue;
        };
        let mishap = match claim {
            Some(claim) => claims::mishap(agent, pod, claim, &tenants).await?,
            None => None,
        };
        let unloaded = || {
            (has_limiter && lacks_limiter(host, id)).then(|| format!(
                "container {container:?} is not held to its share, as no program in it has loaded the limiter; a static or musl program cannot, so use an image with glibc",
            ))
        };
        if let Some(note) = mishap.or_else(unloaded) {
            let about = pod.object_ref(&());
            events::about(agent, &about, EventType::Warning, "GPUShareNotEnforced", &note).await?;
        }
        fs::write(&inspected, id).with_context(|| format!("writing {}", inspected.display()))?;
    }
    Ok(())
}

fn running_id<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let own = pod::statuses(pod).find(|it| it.name == container)?;
    own.state.as_ref()?.running.as_ref()?;
    Some(own.container_id.as_ref()?.split_once("://")?.1)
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
