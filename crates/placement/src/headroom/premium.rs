//! What whole cards and whole nodes are worth, whatever has been asked for lately.
//!
//! The forecast opens a fresh card or node whenever it expects other pods to fill the used ones
//! better. That is a bet on pods that may never come, and the premium bounds it: it is nothing
//! while little room is being kept in this way, and soon outweighs the forecast as that grows.

use super::node::Node;
use super::non_gpu::NonGpuLoad;

/// The room that may be kept on used nodes, for each node that is free. It rises from the first
/// figure to the second as pods with no GPU take from the first part of the CPU to the second, as
/// CPU must then be packed too. With much more, shares end up on every node.
const TOLERANCE: [f32; 2] = [0.02, 0.03];
const CPU_WITHOUT_GPUS: [f32; 2] = [0.2, 0.35];

/// What opening a node costs that pods with no GPU keep running anyway, as against an empty one.
/// It changes with the tolerance.
const KEPT_RUNNING: [f32; 2] = [0.3, 0.6];

/// What a pod with no GPU pays for the CPU of a node whose cards are all free, as against about 3 for a card.
const WITHOUT_GPUS: f32 = 0.3;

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
    idle_card: f32,
    emptiness: f32,
    empty_node: f32,
    running_node: f32,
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
        // Where they will take all the CPU however it is packed, whole nodes are all there is to save.
        let [low, high] = CPU_WITHOUT_GPUS;
        let laxness = if cpu < 1.0 { ((cpu - low) / (high - low)).clamp(0.0, 1.0) } else { 0.0 };
        let [tolerance, kept_running] =
            [TOLERANCE, KEPT_RUNNING].map(|[strict, lax]| strict + (lax - strict) * laxness);
        let tolerated = tolerance * (free_nodes as f32 + ALWAYS_FREE * nodes.max(1) as f32);
        let strength = (kept / tolerated).powi(4).min(MOST) * fade(emptiness);
        Self {
            idle_card: strength * MINOR,
            // The fuller nodes come first, so that the others can drain, unless CPU must decide.
            emptiness: strength * MINOR * (1.0 - laxness),
            empty_node: strength,
            running_node: strength * kept_running,
            fixed_cpu,
        }
    }

    /// The forecast would give such pods the CPU that recent pods do not need, of one free node after another.
    pub fn without_gpus(emptiness: f32) -> Self {
        let price = WITHOUT_GPUS * fade(emptiness);
        Self { empty_node: price, running_node: price, ..Self::default() }
    }

    pub fn for_idle_card(self) -> f32 {
        self.idle_card
    }

    pub fn for_node(self, node: &Node) -> f32 {
        let opening =
            if node.non_gpu_cpu > self.fixed_cpu { self.running_node } else { self.empty_node };
        self.emptiness * node.emptiness + f32::from(node.is_free) * opening
    }
}

fn fade(emptiness: f32) -> f32 {
    (emptiness / NEARLY_FULL).min(1.0).powi(4)
}
