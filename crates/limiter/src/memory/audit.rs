//! Memory that no allocation call shows: contexts, modules, stacks and the driver's rounding.
//!
//! It is what NVML reports for this process, beyond what is tracked. NVML may name processes by their ids
//! on the host, which a container cannot know. So this process is one of those that appeared while
//! it made its first context, and of those, the ones that hold too little are ruled out.

use alloc::vec::Vec;

use crate::ffi::types::NvmlProcess;

#[derive(Default)]
pub struct Unseen {
    pub bytes: u64,
    suspects: Vec<u32>,
}

impl Unseen {
    pub fn identify(&mut self, own_pid: u32, before: &[NvmlProcess], after: &[NvmlProcess]) {
        let is_new = |pid: &u32| before.iter().all(|process| process.pid != *pid);
        self.suspects = after.iter().map(|process| process.pid).filter(is_new).collect();
        if self.suspects.is_empty() || self.suspects.contains(&own_pid) {
            self.suspects = [own_pid].into();
        }
    }

    /// `booked` is at most what the process holds, unless `is_changing`. When in doubt the figure
    /// only rises, and only to what is certain.
    pub fn update(&mut self, processes: &[NvmlProcess], booked: u64, is_changing: bool) {
        let is_possible = |it: &&NvmlProcess| {
            self.suspects.contains(&it.pid) && (it.bytes >= booked || self.suspects.len() == 1)
        };
        let possible: Vec<_> = processes.iter().filter(is_possible).collect();
        let Some(least) = possible.iter().map(|process| process.bytes.saturating_sub(booked)).min()
        else {
            return;
        };
        if !is_changing {
            self.suspects = possible.iter().map(|process| process.pid).collect();
        }
        self.bytes = if is_changing || possible.len() > 1 { self.bytes.max(least) } else { least };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(processes: &[(u32, u64)]) -> Vec<NvmlProcess> {
        processes
            .iter()
            .map(|&(pid, bytes)| NvmlProcess { pid, bytes, ..NvmlProcess::default() })
            .collect()
    }

    #[test]
    fn a_twin_that_started_at_the_same_time_is_never_paid_for() {
        let mut unseen = Unseen { bytes: 250, ..Unseen::default() };
        unseen.identify(1, &listed(&[(40, 9000)]), &listed(&[(40, 9000), (41, 10), (42, 300)]));
        let mut after = |twin, own, booked| {
            unseen.update(&listed(&[(40, 9000), (41, twin), (42, own)]), booked, false);
            unseen.bytes
        };
        assert_eq!([after(10, 300, 0), after(8000, 300, 0)], [250, 300]);
        assert_eq!([after(300, 1350, 1000), after(1001, 1200, 1000)], [350, 200]);
    }

    #[test]
    fn a_call_in_flight_cannot_lower_the_figure() {
        let mut unseen = Unseen { bytes: 300, ..Unseen::default() };
        unseen.identify(7, &[], &listed(&[(6, 1), (7, 300)]));
        unseen.update(&listed(&[(6, 5000), (7, 300)]), 1000, true);
        assert_eq!(unseen.bytes, 300);
    }
}
