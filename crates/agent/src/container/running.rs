//! The containers that really run, as the kernel shows them. The API server and the kubelet both
//! forget a pod that was deleted by force, and neither knows what is mounted in one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use aliquot_cluster::pod;
use aliquot_devices::HostRoot;
use aliquot_limiter_carrier::{LIVE_PREFIX, NAME_PREFIX};
use aliquot_model::Uid;
use aliquot_usage::LIMITS_DIRECTORY;
use rustix::process::{Pid, Signal, kill_process};

use super::limiter::PRELOAD_PATH;
use super::token::Token;
use crate::node_pods::Pods;

/// The processes of one mount namespace.
pub struct Container {
    /// Their directories in the host's `/proc`. There is at least one.
    pub processes: Vec<PathBuf>,
    pub cgroups: Cgroups,
    pub mounts: Mounts,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mounts {
    /// That of the limits that it has.
    pub token: Option<Token>,
    /// Whether the host has deleted files that it needs, so that a new process would not be capped.
    pub is_broken: bool,
    /// Whether it was given the limiter.
    pub preloads: bool,
    /// Whether that follows its limits as they change.
    pub is_live: bool,
}

impl Mounts {
    /// Each line has the source's path in its file system, and then the mount point.
    fn read(mountinfo: &str) -> Self {
        let all = || {
            mountinfo.lines().filter_map(|line| line.split(' ').nth(3).zip(line.split(' ').nth(4)))
        };
        let Some((source, _)) = all().rfind(|(_, point)| *point == LIMITS_DIRECTORY) else {
            return Self::default();
        };
        let deleted = source.strip_suffix("//deleted");
        let name = Path::new(deleted.unwrap_or(source)).file_name().and_then(|it| it.to_str());
        let Some(token) = name.and_then(Token::parse) else { return Self::default() };
        let has = |start: &str| all().any(|(_, point)| point.starts_with(start));
        let preloads =
            all().any(|(source, point)| point == PRELOAD_PATH && source.contains(token.as_str()));
        let is_live = has(&format!("{LIMITS_DIRECTORY}/{LIVE_PREFIX}"));
        let lacks_library = preloads && !has(&format!("{LIMITS_DIRECTORY}/{NAME_PREFIX}"));
        Self {
            token: Some(token),
            is_broken: deleted.is_some() || lacks_library,
            preloads,
            is_live,
        }
    }
}

impl Container {
    /// A static init with a glibc child is fine. `None` if it has just ended.
    pub fn has_limiter(&self) -> Option<bool> {
        let maps = self.processes.iter().filter_map(|it| fs::read_to_string(it.join("maps")).ok());
        let mut maps = maps.filter(|it| !it.is_empty()).peekable();
        maps.peek()?;
        Some(maps.any(|maps| maps.contains(NAME_PREFIX)))
    }

    /// The agent shares the host's process ids.
    pub fn kill(&self) {
        let ids = self.processes.iter().filter_map(|it| it.file_name()?.to_str()?.parse().ok());
        ids.filter_map(Pid::from_raw).for_each(|it| _ = kill_process(it, Signal::KILL));
    }

    pub fn has_nvidia_card(&self) -> bool {
        let is_card =
            |name: &str| name.strip_prefix("nvidia").is_some_and(|it| it.parse::<u32>().is_ok());
        let nodes = self.processes.iter().take(1).flat_map(|it| fs::read_dir(it.join("root/dev")));
        nodes.flatten().flatten().any(|it| it.file_name().to_str().is_some_and(is_card))
    }
}

pub fn running(host: &HostRoot) -> Vec<Container> {
    let (mut namespaces, proc) = (BTreeMap::<_, Vec<_>>::new(), host.locate("/proc"));
    for pid in host.names("/proc").into_iter().filter(|it| it.parse::<u32>().is_ok()) {
        if let Ok(namespace) = fs::read_link(proc.join(&pid).join("ns/mnt")) {
            namespaces.entry(namespace).or_default().push(proc.join(pid));
        }
    }
    let container = |processes: Vec<PathBuf>| {
        let read = |name| processes.iter().find_map(|it| fs::read(it.join(name)).ok());
        let (mounts, cgroups) = (read("mountinfo")?, read("cgroup")?);
        let [mounts, cgroups] = [&mounts, &cgroups].map(|it| String::from_utf8_lossy(it));
        Some(Container {
            mounts: Mounts::read(&mounts),
            cgroups: Cgroups::new(&cgroups),
            processes,
        })
    };
    namespaces.into_values().filter_map(container).collect()
}

/// Those of a process, unless it has just ended.
pub struct Cgroups(String);

impl Cgroups {
    pub fn of(host: &HostRoot, pid: u32) -> Option<Self> {
        host.attribute(format!("/proc/{pid}/cgroup")).map(|text| Self::new(&text))
    }

    /// The kubelet names a pod's cgroup by its UID, in which systemd wants underscores.
    pub fn new(text: &str) -> Self {
        Self(text.replace('_', "-"))
    }

    pub fn are_of(&self, pod: &Uid) -> bool {
        self.0.contains(&*pod.0)
    }

    pub fn name(&self, container_id: &str) -> bool {
        self.0.contains(container_id)
    }

    pub fn container<'a>(&self, pods: &'a Pods) -> Option<(&'a Uid, &'a str)> {
        let (uid, pod) = pods.iter().find(|(uid, _)| self.are_of(uid))?;
        let is_named = |id: &str| id.split_once("://").is_some_and(|it| self.name(it.1));
        let status =
            pod::statuses(pod).find(|it| it.container_id.as_deref().is_some_and(is_named))?;
        Some((uid, &status.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_mounts_show_its_token_and_whether_its_files_are_gone() {
        let token = Token::fresh();
        let home = format!("/aliquot/{}", token.as_str());
        let read = |mounts: &[(&str, &str)]| {
            let line = |(source, point): &(&str, &str)| {
                format!("9 1 0:5 {source} {point} ro - tmpfs tmpfs rw\n")
            };
            let Mounts { token: found, is_broken, .. } =
                Mounts::read(&mounts.iter().map(line).collect::<String>());
            (found.as_ref() == Some(&token), is_broken)
        };
        let (limits, preload) =
            ((&*home, "/etc/aliquot"), (&*format!("{home}/ld.so.preload"), PRELOAD_PATH));
        let library =
            ("/aliquot/aliquot-limiter-1.so//deleted", "/etc/aliquot/aliquot-limiter-1.so");
        assert_eq!([read(&[limits]), read(&[limits, preload, library])], [(true, false); 2]);
        assert_eq!(read(&[limits, preload]), (true, true));
        assert_eq!(read(&[(&format!("{home}//deleted"), "/etc/aliquot")]), (true, true));
        assert_eq!(read(&[("/kubelet/config", "/etc/aliquot"), ("/", "/")]), (false, false));
    }
}
