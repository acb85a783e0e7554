//! Finds the other device plugins that offer GPUs. The kubelet obeys whichever registered last,
//! so one that does no harm today can take the cards at the next reboot.

use std::path::Path;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::pod;
use aliquot_devices::HostRoot;
use aliquot_model::report::finding::REMOVE_RIVAL;
use aliquot_model::{Check, Finding};
use tokio::net::UnixStream;

use super::sockets::{PLUGIN_DIRECTORY, SOCKET_PREFIX};
use crate::container::running::Cgroups;
use crate::node_pods::Pods;

/// A plugin is told by its socket's name. To ask for its devices would take their health from the kubelet.
/// Each mark counts while Aliquot reads the resource beside it.
const MARKS: [(&str, Option<&str>); 5] = [
    ("nvidia", None),
    ("amd.com", None),
    ("volcano", Some("volcano.sh/")),
    ("vcore", Some("tencent.com/")),
    ("vmemory", Some("tencent.com/")),
];

fn is_other_plugin(dialects: &Dialects, socket: &str) -> bool {
    let is_read = |domain| dialects.counts().any(|count| count.starts_with(domain));
    // KubeVirt's cards are bound to another driver, so they are never ours.
    ![SOCKET_PREFIX, "kubevirt-"].iter().any(|prefix| socket.starts_with(prefix))
        && MARKS.iter().any(|(mark, domain)| socket.contains(mark) && domain.is_none_or(is_read))
}

pub async fn find(host: &HostRoot, dialects: &Dialects, pods: &Pods) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in
        host.names(PLUGIN_DIRECTORY).into_iter().filter(|name| is_other_plugin(dialects, name))
    {
        // A plugin that is gone leaves its socket behind.
        if let Ok(socket) = UnixStream::connect(host.locate(PLUGIN_DIRECTORY).join(&name)).await {
            let pid = socket.peer_cred().ok().and_then(|it| it.pid()?.try_into().ok());
            let owner =
                pid.and_then(|pid| owner(host, pods, pid)).unwrap_or("a program".to_owned());
            let cause = format!("{owner} offers GPUs to the kubelet too");
            findings.push(Check::RivalPlugin.problem(cause, REMOVE_RIVAL));
        }
    }
    findings.sort();
    findings.dedup();
    findings
}

fn owner(host: &HostRoot, pods: &Pods, pid: u32) -> Option<String> {
    let cgroups = Cgroups::of(host, pid)?;
    if let Some((_, pod)) = pods.iter().find(|(uid, _)| cgroups.are_of(uid)) {
        return Some(pod::owner(pod));
    }
    let words = host.attribute(format!("/proc/{pid}/cmdline"))?;
    Some(format!("the program {}", Path::new(words.split('\0').next()?).file_name()?.display()))
}
