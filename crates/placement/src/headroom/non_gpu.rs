//! The pods with no GPU that are yet to come to the GPU nodes.

use super::node::Node;

/// A fleet that is nearly idle says little of how many such pods come with each GPU pod.
const LEAST_IN_USE: f32 = 0.1;
const MOST_CPU: f32 = 0.4;

/// How much of the projection is counted on. Each node that GPU pods fill turns some of it away.
const CONFIDENCE: f32 = 0.3;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct NonGpuLoad {
    /// The part of the fleet's CPU that they will ask for, once its cards are all in use.
    pub cpu: f32,
    /// What every node has, such as a DaemonSet's pods. It does not grow.
    pub fixed_cpu: f32,
    /// kube-scheduler puts each on the least allocated node, and so fills every node to one level.
    /// This is that part of a node's CPU.
    pub level: f32,
}

impl NonGpuLoad {
    /// Each of `nodes` stands for so many. With `is_spread`, kube-scheduler places these pods.
    pub fn expect(nodes: &[(&mut Node, f32)], is_spread: bool) -> Self {
        let sum = |of: &dyn Fn(&Node) -> f32| {
            nodes.iter().map(|(it, copies)| copies * of(it)).sum::<f32>()
        };
        let idle = sum(&|it| it.seats.iter().filter(|seat| seat.is_idle).count() as f32)
            / sum(&|it| it.cards).max(1.0);
        let fixed_cpu = nodes.iter().map(|(it, _)| it.non_gpu_cpu).fold(f32::MAX, f32::min);
        let all = sum(&|it| it.allocatable_cpu).max(1.0);
        let present = sum(&|it| it.non_gpu_cpu - fixed_cpu) / all;
        let cpu = present / (1.0 - idle).max(LEAST_IN_USE);
        let due = if is_spread { CONFIDENCE * cpu.min(MOST_CPU) * idle * all } else { 0.0 };
        let taken_at = |level: f32| {
            sum(&|it| (it.host.millicores as f32 - (1.0 - level) * it.allocatable_cpu).max(0.0))
        };
        let halves = (1..=10).map(|step| 0.5f32.powi(step)).filter(|_| due > 0.0);
        let level =
            halves.fold(0.0, |low, step| if taken_at(low + step) < due { low + step } else { low });
        Self { cpu, fixed_cpu, level }
    }
}
