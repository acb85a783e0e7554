//! Graphs of kernels and of memory nodes.

use std::collections::HashMap;

use crate::driver::*;
use crate::memory::{device_of, graph_pool};

#[derive(Clone, Copy)]
pub enum Node {
    Kernel(u64),
    Allocation { device: usize, address: u64, bytes: u64 },
    Free(u64),
    Child(u64),
}

/// By the handles of graphs and of executable ones. A node's handle is its graph's and its position.
#[derive(Default)]
pub struct Graphs(pub HashMap<u64, Vec<Node>>);

const POSITIONS: u64 = 1 << 20;
/// What an executable graph takes of the card.
const BYTES_A_KERNEL: u64 = 64 << 10;

impl Driver {
    pub fn add_graph(&mut self, nodes: Vec<Node>) -> u64 {
        let handle = self.handle();
        self.graphs.0.insert(handle, nodes);
        handle
    }

    fn instantiate(&mut self, graph: u64) -> Answer<u64> {
        let nodes = self.nodes(graph)?.clone();
        let kernels = nodes.iter().filter(|node| matches!(node, Node::Kernel(_))).count() as u64;
        let executable = self.add_graph(nodes);
        self.allocate_in(executable, self.current()?, kernels * BYTES_A_KERNEL).and(Ok(executable))
    }

    fn nodes(&mut self, graph: u64) -> Answer<&mut Vec<Node>> {
        self.graphs.0.get_mut(&graph).ok_or(INVALID_VALUE)
    }

    fn node(&mut self, handle: u64) -> Answer<Node> {
        let position = usize::try_from(handle % POSITIONS).or(Err(INVALID_VALUE))?;
        self.nodes(handle - handle % POSITIONS)?.get(position).copied().ok_or(INVALID_VALUE)
    }

    fn run(&mut self, graph: u64, stream: u64) -> Answer {
        self.nodes(graph)?.clone().into_iter().try_for_each(|node| match node {
            Node::Kernel(length) => self.launch(length, stream),
            Node::Allocation { device, address, bytes } => {
                self.draw(graph_pool(device), address, bytes)
            }
            Node::Free(address) => self.release(address),
            Node::Child(graph) => self.run(graph, stream),
        })
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`: the place, and at the end the size and the address.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllocationNode([u32; 4], [u64; 11], u64, u64);

calls! {
    [cuGraphCreate] (out: Ptr<u64>) => with(|it| out.set(it.add_graph(Vec::new())));
    [cuGraphAddMemAllocNode] (out: Ptr<u64>, graph: u64, _after: u64, _count: u64, node: Ptr<AllocationNode>) => with(|it| {
        let (AllocationNode(placing, rest, bytes, _), address) = (node.get()?, it.handle());
        let nodes = it.nodes(graph)?;
        nodes.push(Node::Allocation { device: device_of(placing).ok_or(NOT_SUPPORTED)?, address, bytes });
        node.set(AllocationNode(placing, rest, bytes, address)).and(out.set(graph + nodes.len() as u64 - 1))
    });
    [cuGraphAddChildGraphNode] (_out: u64, graph: u64, _after: u64, _count: u64, child: u64)
        => with(|it| it.nodes(graph).map(|nodes| nodes.push(Node::Child(child))));
    [cuGraphChildGraphNodeGetGraph] (node: u64, out: Ptr<u64>) => with(|it| match it.node(node)? {
        Node::Child(graph) => out.set(graph),
        _ => Err(INVALID_VALUE),
    });
    [cuGraphGetNodes] (graph: u64, out: Ptr<u64>, count: Ptr<usize>) => with(|it| {
        let (have, room) = (it.nodes(graph)?.len(), if out.0.is_null() { 0 } else { count.get()? });
        (0..have.min(room)).try_for_each(|at| Ptr(out.0.wrapping_add(at)).set(graph + at as u64)).and(count.set(have))
    });
    [cuGraphNodeGetType] (node: u64, out: Ptr<u32>) => with(|it| out.set(match it.node(node)? {
        Node::Kernel(_) => 0,
        Node::Child(_) => 4,
        Node::Allocation { .. } => 10,
        Node::Free(_) => 11,
    }));
    [cuGraphMemAllocNodeGetParams] (node: u64, out: Ptr<AllocationNode>) => with(|it| {
        let Node::Allocation { device, address, bytes } = it.node(node)? else { return Err(INVALID_VALUE) };
        out.set(AllocationNode([1, 0, 1, device.try_into().unwrap_or(0)], [0; 11], bytes, address))
    });
    [cuGraphInstantiate_v2 cuGraphInstantiateWithFlags cuGraphInstantiateWithParams] (out: Ptr<u64>, graph: u64)
        => with(|it| out.set(it.instantiate(graph)?));
    [cuGraphDestroy cuGraphExecDestroy] (graph: u64) => with(|it| {
        it.free_all_of(graph);
        it.graphs.0.remove(&graph).map(drop).ok_or(INVALID_VALUE)
    });
    [cuGraphMemFreeNodeGetParams] (node: u64, out: Ptr<u64>) => with(|it| match it.node(node)? {
        Node::Free(address) => out.set(address),
        _ => Err(INVALID_VALUE),
    });
    [cuGraphLaunch] (graph: u64, stream: u64) => with(|it| it.run(graph, stream));
    [cuDeviceGraphMemTrim] (ordinal: u32) => with(|it| it.trim(graph_pool(ordinal as usize), 0));
    [cuDeviceGetGraphMemAttribute] (ordinal: u32, attribute: u32, out: Ptr<u64>) => with(|it| match attribute {
        2 => out.set(it.pool(graph_pool(ordinal as usize)).reserved),
        _ => Err(NOT_SUPPORTED),
    });
}
