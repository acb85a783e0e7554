//! Tells the memory of the pods that Aliquot placed from everyone else's.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aliquot_cluster::{elastic, pod};
use aliquot_devices::HostRoot;
use aliquot_devices::scan::Usage;
use aliquot_model::hardware::foreign;
use aliquot_model::{Device, DeviceId, Inventory, Mib, NodeAccount, Uid};

use crate::container::running::Cgroups;
use crate::node_pods::NodePods;

const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Census {
    taken: Option<Instant>,
}

impl Census {
    /// Sets each device's foreign use. `published` has the figures so far.
    pub fn take<'a>(
        &mut self,
        host: &HostRoot,
        devices: impl Iterator<Item = &'a mut Device>,
        usage: &BTreeMap<DeviceId, Usage>,
        (node_pods, account): (&NodePods, &NodeAccount),
        published: &Inventory,
    ) {
        // Each write to the Node prompts another look, which must not prompt another write.
        let is_due = self.taken.is_none_or(|taken| taken.elapsed() >= PERIOD);
        if is_due {
            self.taken = Some(Instant::now());
        }
        for device in devices {
            device.foreign = published.device(&device.id).map(|it| it.foreign).unwrap_or_default();
            if let Some(usage) = usage.get(&device.id).filter(|_| is_due) {
                let measured =
                    measure(&device.id, usage, node_pods, account, |pid| Cgroups::of(host, pid));
                device.foreign = foreign::settle(device.foreign, measured, device.reserve);
            }
        }
    }
}

fn measure(
    device: &DeviceId,
    usage: &Usage,
    node_pods: &NodePods,
    account: &NodeAccount,
    cgroups: impl Fn(u32) -> Option<Cgroups>,
) -> Mib {
    let is_on_it = |uid: &Uid| account.holder(uid).is_some_and(|it| it.is_on(device));
    let by_claims = node_pods
        .claimants()
        .filter(|(token, ..)| is_on_it(&token.uid()))
        .map(|(.., it)| pod::uid(it));
    let users: Vec<_> =
        node_pods.pods.keys().filter(|it| is_on_it(it)).cloned().chain(by_claims).collect();
    let is_strange = |cgroups: Cgroups| users.iter().all(|uid| !cgroups.are_of(uid));
    let strangers =
        usage.processes.iter().filter(|(pid, _)| cgroups(**pid).is_some_and(is_strange));
    let strangers = strangers.map(|(_, memory)| *memory).fold(Mib(0), Mib::saturating_add);
    // What is borrowed must stay on offer, as it is given back when its owner comes.
    let limits = users
        .iter()
        .filter_map(|uid| elastic::memory_limit(&node_pods.pods.get(uid)?.metadata).ok()?);
    let booked = limits.fold(account.load(device).memory, Mib::saturating_add);
    foreign::measure(usage.used, strangers, booked)
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::fixtures;

    #[test]
    fn a_process_is_ours_only_in_a_pod_that_was_given_this_card() {
        let pods = [("1a-2b", "a"), ("3c-4d", "b")]
            .map(|(uid, card)| fixtures::pod(uid, card, 9000, true));
        let pods = NodePods { pods: crate::node_pods::live(pods), ..NodePods::default() };
        let account = pods.account(&fixtures::hardware(), Vec::new());
        let cases = [
            (Some("4:memory:/kubepods/besteffort/pod1a-2b/f00"), 0),
            (Some("0::/../../kubepods-burstable-pod1a_2b.slice/cri-containerd-f00.scope"), 0),
            (Some("0::/kubepods/pod3c-4d/f00"), 5000),
            (Some("0::/user.slice/session-2.scope"), 5000),
            (None, 0),
        ];
        let usage =
            Usage { used: Mib(5000), processes: [(7, Mib(5000))].into(), ..Usage::default() };
        for (cgroups, foreign) in cases {
            let measured = measure(&DeviceId("a".into()), &usage, &pods, &account, |_| {
                cgroups.map(Cgroups::new)
            });
            assert_eq!(measured, Mib(foreign), "{cgroups:?}");
        }
    }
}
