//! Tells which container each process on a card belongs to.

use aliquot_devices::scan::Usage;
use aliquot_model::{CardUse, Mib, Use};

use crate::container::running::Cgroups;
use crate::node_pods::Pods;

pub fn attribute(usage: &Usage, pods: &Pods, cgroups: impl Fn(u32) -> Option<Cgroups>) -> CardUse {
    let percent = |pid| usage.busy_processes.as_ref().map(|it| it.get(pid).copied().unwrap_or(0));
    let absent = Use { memory: Mib(0), percent: usage.busy_processes.as_ref().map(|_| 0) };
    // A partition has no figure of its own.
    let listed = usage.processes.values().copied().fold(Mib(0), Mib::saturating_add);
    let all =
        Use { memory: if usage.used.is_zero() { listed } else { usage.used }, percent: usage.busy };
    let mut card = CardUse { all, absent, ..CardUse::default() };
    for (pid, memory) in &usage.processes {
        if let Some((pod, container)) = cgroups(*pid).and_then(|it| it.container(pods)) {
            let containers = card.pods.entry(pod.clone()).or_default();
            let sum = containers.entry(container.to_owned()).or_insert(absent);
            *sum = sum.plus(Use { memory: *memory, percent: percent(pid) });
        }
    }
    card
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_containers_processes_add_up_under_either_cgroup_driver() {
        let status = |name, id| json!({"name": name, "containerID": format!("containerd://{id}")});
        let pod = json!({"metadata": {"uid": "1a-2b"},
            "status": {"containerStatuses": [status("main", "f00"), status("side", "ba7")]}});
        let pods = crate::node_pods::live([serde_json::from_value::<
            k8s_openapi::api::core::v1::Pod,
        >(pod)
        .unwrap()
        .into()]);
        let cgroups = [
            "4:memory:/kubepods/besteffort/pod1a-2b/f00",
            "0::/kubepods-burstable-pod1a_2b.slice/cri-containerd-f00.scope",
            "0::/kubepods/pod1a-2b/ba7",
            "0::/user.slice/session-2.scope",
        ];
        let mut usage = Usage {
            processes: (0..4).map(|pid| (pid, Mib(100 << pid))).collect(),
            busy_processes: Some([(0, 10), (1, 20), (3, 40)].into()),
            ..Usage::default()
        };
        let figures = |usage: &Usage| {
            let card = attribute(usage, &pods, |pid| Some(Cgroups::new(cgroups[pid as usize])));
            let uses = card.pods.values().flat_map(|it| it.values()).chain([&card.absent]);
            uses.map(|it| (it.memory.0, it.percent)).collect::<Vec<_>>()
        };
        assert_eq!(figures(&usage), [(300, Some(30)), (400, Some(0)), (0, Some(0))]);
        usage.busy_processes = None;
        assert_eq!(figures(&usage), [(300, None), (400, None), (0, None)]);
    }
}
