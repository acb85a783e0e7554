//! What whole cards and whole nodes are worth, whatever has been asked for lately.
//!
//! The forecast opens a fresh card or node whenever it expects other pods to fill the used ones
//! better. That is a bet on pods that may never come, and the premium bounds it: it is nothing
//! while little room is being kept in this way, and soon outweighs the forecast as that grows.

use super::node::Node;
use super::non_gpu::NonGpuLoad;

/// The room that may be kept on used nodes, for each node that is free. It rises from the first
/// figure to the second as pods with no GPU take from the first part of the CPU to the second. They
/// leave few nodes whole anyway, and CPU is then what has to be packed.
const TOLERANCE: [f32; 2] = [0.02, 0.7];
const CPU_WITHOUT_GPUS: [f32; 2] = [0.2, 0.35];

/// What opening a node costs that pods with no GPU keep running anyway, as against an empty one.
/// It changes with the tolerance.
const KEPT_RUNNING: [f32; 2] = [0.3, 1.0];

/// So much of the fleet counts as free in any case, or a full fleet would leave no choice at all.
const ALWAYS_FREE: f32 = 0.1;

/// With less of its cards free, a fleet has no nodes to spare, and the premium fades.
const NEARLY_FULL: f32 = 0.2;

/// About the worth of three cards, so that a pod still does not strand a node's cards to spare another.
const MOST: f32 = 10.0;

/// What opening a card costs, and choosing an empty node over a full one, as against opening a node.
const MINOR: f32 = 0.3;

#[derive(Clone, Copy, Default)]
pub(super) struct Premium {
    strength: f32,
    kept_running: f32,
    fixed_cpu: f32,
}

impl Premium {
    /// `kept` is the room for pods like this one on the used nodes, in nodes. `emptiness` is the fleet's.
    pub fn new(
        kept: f32,
        free_nodes: usize,
        nodes: usize,
        emptiness: f32,
        NonGpuLoad { cpu, fixed_cpu, .. }: NonGpuLoad,
    ) -> Self {
        let fade = (emptiness / NEARLY_FULL).min(1.0).powi(4);
        // Where they will take all the CPU however it is packed, whole nodes are all there is to save.
        let [low, high] = CPU_WITHOUT_GPUS;
        let laxness = if cpu < 1.0 { ((cpu - low) / (high - low)).clamp(0.0, 1.0) } else { 0.0 };
        let [tolerance, kept_running] =
            [TOLERANCE, KEPT_RUNNING].map(|[strict, lax]| strict + (lax - strict) * laxness);
        let tolerated = tolerance * (free_nodes as f32 + ALWAYS_FREE * nodes.max(1) as f32);
        Self { strength: (kept / tolerated).powi(4).min(MOST) * fade, kept_running, fixed_cpu }
    }

    pub fn for_idle_card(self) -> f32 {
        self.strength * MINOR
    }

    /// The fuller nodes come first, so that the others can drain.
    pub fn for_node(self, node: &Node) -> f32 {
        let opening = if node.non_gpu_cpu > self.fixed_cpu { self.kept_running } else { 1.0 };
        self.strength * (MINOR * node.emptiness + f32::from(node.is_free) * opening)
    }
}
