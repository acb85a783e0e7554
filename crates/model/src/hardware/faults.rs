//! What NVIDIA's error events mean for a card, and when it has recovered.

use serde::{Deserialize, Serialize};

use crate::{DeviceId, Problem, Record};

/// How long a card must stay quiet after a passing fault.
pub const QUIET_SECONDS: u64 = 60;

/// The remedy for a lasting fault.
pub const RESET: &str = "reset the card or reboot the node";

const OFF_THE_BUS: u64 = 79;

/// After these the card needs a reset: memory errors that were not contained, a halted or
/// unresponsive controller, a broken NVLink, and falling off the bus.
const LASTING_XIDS: [u64; 10] = [48, 62, 64, 74, OFF_THE_BUS, 95, 119, 120, 140, 143];

/// The GPU instance and the compute instance of a MIG device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstanceIds {
    pub gpu: u32,
    pub compute: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    pub card: DeviceId,
    /// `None` for an uncorrectable ECC error.
    pub xid: Option<u64>,
    /// `None` touches every instance.
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

impl Fault {
    fn is_lasting(&self) -> bool {
        self.xid.is_none_or(|xid| LASTING_XIDS.contains(&xid))
    }

    fn touches(&self, card: &DeviceId, instance: Option<InstanceIds>) -> bool {
        let is_within = |ids: InstanceIds| {
            self.gpu_instance == Some(ids.gpu)
                && self.compute_instance.is_none_or(|it| it == ids.compute)
        };
        self.card == *card && (self.gpu_instance.is_none() || instance.is_some_and(is_within))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    fault: Fault,
    /// In seconds since the epoch.
    last: u64,
    /// Whether it stands for faults whose record was lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    presumed: bool,
}

/// The agent keeps it in a file that a reboot clears, and its own restart does not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FaultLog {
    faults: Vec<Entry>,
    /// What tells this load of the kernel module from the next.
    #[serde(rename = "driverLoad", default, skip_serializing_if = "Option::is_none")]
    driver_load: Option<u64>,
}

impl FaultLog {
    /// For a card that may have had a lasting fault, by a log that cannot be read.
    pub fn suspect(&mut self, card: DeviceId, now: u64) {
        let fault = Fault { card, xid: None, gpu_instance: None, compute_instance: None };
        self.faults.push(Entry { fault, last: now, presumed: true });
    }

    /// Loading the kernel module anew resets every card. A library that fails to open does not.
    pub fn note_driver_load(&mut self, load: u64) {
        if self.driver_load.replace(load).is_some_and(|before| before != load) {
            self.faults.clear();
        }
    }

    /// Takes in new events, and forgets the passing faults that have been quiet for long enough.
    pub fn advance(&mut self, events: Vec<Fault>, ignored_xids: &[u64], now: u64) {
        for fault in events {
            self.faults.retain(|entry| entry.fault != fault);
            self.faults.push(Entry { fault, last: now, presumed: false });
        }
        self.faults.retain(|Entry { fault, last, .. }| {
            let is_ignored = fault.xid.is_some_and(|xid| ignored_xids.contains(&xid));
            !is_ignored && (fault.is_lasting() || now.abs_diff(*last) < QUIET_SECONDS)
        });
    }

    /// A card that answers again is back on the bus. That says nothing of its other faults.
    pub fn note_return(&mut self, card: &DeviceId) {
        self.faults
            .retain(|Entry { fault, .. }| fault.card != *card || fault.xid != Some(OFF_THE_BUS));
    }

    /// Why the card, or this instance of it, is unhealthy.
    pub fn verdict(&self, card: &DeviceId, instance: Option<InstanceIds>) -> Option<Problem> {
        self.worst(|it| it.touches(card, instance))
    }

    /// For a card that is cut on demand, where the next instance could get a faulty one's slices.
    pub fn verdict_on_any_part(&self, card: &DeviceId) -> Option<Problem> {
        self.worst(|it| it.card == *card)
    }

    fn worst(&self, counts: impl Fn(&Fault) -> bool) -> Option<Problem> {
        let touching = self.faults.iter().filter(|it| counts(&it.fault));
        let Entry { fault: worst, presumed, .. } =
            touching.min_by_key(|it| (!it.fault.is_lasting(), it.fault.xid))?;
        if *presumed {
            let cause = "it was not known to be healthy when the record of its faults was damaged";
            return Some(Problem::new(cause, RESET));
        }
        let what =
            worst.xid.map_or("an uncorrectable ECC error".to_owned(), |xid| format!("Xid {xid}"));
        Some(if worst.is_lasting() {
            Problem::new(format!("it reported {what}"), RESET)
        } else {
            Problem::without_remedy(format!(
                "it reported {what}, and returns after {QUIET_SECONDS} quiet seconds"
            ))
        })
    }
}

impl Record for FaultLog {
    const NAME: &'static str = "faults.json";
    const VERSION: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn card() -> DeviceId {
        DeviceId("a".into())
    }

    fn after(
        xid: Option<u64>,
        gpu_instance: Option<u32>,
        compute_instance: Option<u32>,
    ) -> FaultLog {
        let mut log = FaultLog::default();
        let fault = Fault { card: card(), xid, gpu_instance, compute_instance };
        log.advance(vec![fault], &Settings::default().ignored_xids, 1000);
        log
    }

    #[test]
    fn only_a_lasting_fault_outlives_the_quiet_time() {
        for (xid, at_once, later) in [
            (Some(31), false, false),
            (Some(94), true, false),
            (Some(79), true, true),
            (Some(119), true, true),
            (None, true, true),
        ] {
            let mut log = after(xid, None, None);
            let mut is_out = |elapsed| {
                log.advance(Vec::new(), &[], 1000 + elapsed);
                log.verdict(&card(), None).is_some()
            };
            assert_eq!(
                [is_out(QUIET_SECONDS - 1), is_out(QUIET_SECONDS)],
                [at_once, later],
                "{xid:?}"
            );
            log.note_return(&card());
            assert_eq!(log.verdict(&card(), None).is_some(), later && xid != Some(79), "{xid:?}");
        }
    }

    #[test]
    fn a_fault_marks_every_instance_that_it_touches_and_no_other() {
        let devices = [None, Some((1, 0)), Some((1, 1)), Some((2, 0))];
        let cases = [
            (None, None, [true; 4]),
            (Some(1), None, [false, true, true, false]),
            (Some(1), Some(1), [false, false, true, false]),
        ];
        for (gpu, compute, expected) in cases {
            let log = after(Some(94), gpu, compute);
            let is_out = |ids: Option<_>| {
                log.verdict(&card(), ids.map(|(gpu, compute)| InstanceIds { gpu, compute }))
                    .is_some()
            };
            assert_eq!(devices.map(is_out), expected);
            assert_eq!(log.verdict(&DeviceId("b".into()), None), None);
        }
    }

    #[test]
    fn only_a_new_load_of_the_driver_clears_a_lasting_fault() {
        let mut suspected = FaultLog::default();
        suspected.suspect(card(), 0);
        for mut log in [after(Some(119), None, None), suspected] {
            let mut is_out = |load| {
                log.note_driver_load(load);
                log.advance(Vec::new(), &[], 9000);
                log.verdict(&card(), None).is_some()
            };
            assert_eq!([is_out(7), is_out(7), is_out(8)], [true, true, false]);
        }
    }
}
