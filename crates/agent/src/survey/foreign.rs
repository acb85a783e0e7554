//! Tells the memory of the pods that Aliquot placed from everyone else's.

use std::collections::BTreeMap;
use std::time::Instant;

use aliquot_core::books::PodUid;
use aliquot_core::foreign;
use aliquot_core::inventory::{Device, DeviceId, Inventory};
use aliquot_core::load::Footprint;
use aliquot_core::units::Mib;
use aliquot_devices::{HostRoot, Usage};

use super::Cgroups;
use crate::SURVEY_PERIOD;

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
        pods: &[(PodUid, Footprint)],
        published: &Inventory,
    ) {
        // Each write to the Node prompts another look, which must not prompt another write.
        let is_due = self.taken.is_none_or(|taken| taken.elapsed() >= SURVEY_PERIOD);
        if is_due {
            self.taken = Some(Instant::now());
        }
        for device in devices {
            device.foreign = published.device(&device.id).map(|it| it.foreign).unwrap_or_default();
            if let Some(usage) = usage.get(&device.id).filter(|_| is_due) {
                let measured = measure(&device.id, usage, pods, |pid| Cgroups::of(host, pid));
                device.foreign = foreign::settle(device.foreign, measured, device.reserve);
            }
        }
    }
}

fn measure(
    device: &DeviceId,
    usage: &Usage,
    pods: &[(PodUid, Footprint)],
    cgroups: impl Fn(u32) -> Option<Cgroups>,
) -> Mib {
    let holders = pods.iter().map(|(uid, all)| (uid, all.on(device))).filter(|it| !it.1.is_idle());
    let is_strange = |cgroups: Cgroups| holders.clone().all(|(uid, _)| !cgroups.are_of(uid));
    let strangers =
        usage.processes.iter().filter(|(pid, _)| cgroups(**pid).is_some_and(is_strange));
    let strangers = strangers.map(|(_, memory)| *memory).fold(Mib(0), Mib::saturating_add);
    let booked = holders.clone().map(|(_, load)| load.memory).fold(Mib(0), Mib::saturating_add);
    foreign::measure(usage.used, strangers, booked)
}

#[cfg(test)]
mod tests {
    use aliquot_cluster::pod::footprint;

    use super::*;
    use crate::handover::tests::pod;

    #[test]
    fn a_process_is_ours_only_in_a_pod_that_was_given_this_card() {
        let pods = [("1a-2b", "a"), ("3c-4d", "b")];
        let pods =
            pods.map(|(uid, card)| (PodUid(uid.into()), footprint(&pod(uid, card, 9000, true))));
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
            let measured =
                measure(&DeviceId("a".into()), &usage, &pods, |_| cgroups.map(Cgroups::new));
            assert_eq!(measured, Mib(foreign), "{cgroups:?}");
        }
    }
}
