//! Stream capture, and the calls that spoil it.

use std::cell::Cell;
use std::collections::HashMap;

use crate::driver::*;
use crate::graphs::Node;
use crate::streams::LEGACY;

const SPOILT: u32 = 901;
const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Captures {
    /// By the stream that began it. `None` once it is spoilt.
    nodes: HashMap<u64, Option<Vec<Node>>>,
    /// That stream, for each that takes part.
    pub origins: HashMap<u64, u64>,
}

impl Captures {
    /// Returns whether the stream is being captured.
    pub fn add(&mut self, stream: u64, node: Node) -> bool {
        let nodes = self.origins.get(&stream).and_then(|origin| self.nodes.get_mut(origin));
        nodes.map(|nodes| nodes.as_mut().map(|nodes| nodes.push(node))).is_some()
    }

    /// For a call that waits or asks. `stream` is the one that it names.
    pub fn disturb(&mut self, stream: Option<u64>) {
        let is_careless = MODE.get() != RELAXED || matches!(stream, Some(0 | LEGACY));
        let origin = stream.and_then(|it| self.origins.get(&it));
        let spoilt = self.nodes.iter_mut().filter(|(it, _)| is_careless || Some(*it) == origin);
        spoilt.for_each(|(_, nodes)| *nodes = None);
    }
}

calls! {
    [cuThreadExchangeStreamCaptureMode] (mode: Ptr<u32>) => mode.set(MODE.replace(mode.get()?));
    [cuStreamBeginCapture_v2 cuStreamBeginRecaptureToGraph cuStreamBeginRecaptureToGraph_ptsz] (stream: u64) => with(|it| {
        it.captures.origins.insert(stream, stream).map_or(Ok(()), |_| Err(INVALID_VALUE))?;
        it.captures.nodes.insert(stream, Some(Vec::new()));
        Ok(())
    });
    [cuStreamIsCapturing] (stream: u64, out: Ptr<u32>) => with(|it| {
        let nodes = it.captures.origins.get(&stream).map(|origin| &it.captures.nodes[origin]);
        out.set(nodes.map_or(0, |it| if it.is_some() { 1 } else { 2 }))
    });
    [cuStreamEndCapture] (stream: u64, out: Ptr<u64>) => with(|it| {
        it.captures.origins.retain(|_, origin| *origin != stream);
        let nodes = it.captures.nodes.remove(&stream).ok_or(INVALID_VALUE)?.ok_or(SPOILT)?;
        out.set(it.add_graph(nodes))
    });
}
