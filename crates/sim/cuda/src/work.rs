//! Streams, events and capture. A process has one queue on each card, and a card divides its time
//! evenly between the processes that have work, at no cost for switching.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};
use std::time::{Duration, SystemTime};

use crate::cards::Process;
use crate::driver::*;
use crate::graphs::Node;

const NOT_READY: u32 = 600;
const CAPTURE_SPOILT: u32 = 901;
const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;
const RELAXED: u32 = 2;

/// The kernel that keeps the card busy until another process has launched as many of them.
const RENDEZVOUS: u64 = u64::MAX;

/// A launcher blocks beyond this many nanoseconds of work, as it does at a full queue.
const QUEUE: u64 = 20_000_000_000;

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A point in a queue.
#[derive(Clone, Copy)]
struct Mark {
    context: u64,
    device: usize,
    queued: u64,
}

type StreamKey = (u64, u64, Option<ThreadId>);

#[derive(Default)]
pub struct Work {
    streams: HashMap<StreamKey, Mark>,
    events: HashMap<u64, Mark>,
    /// `None` once it is spoilt.
    captures: HashMap<u64, Option<Vec<Node>>>,
}

fn key(stream: u64) -> StreamKey {
    match stream {
        0 | LEGACY => (LEGACY, CURRENT.get(), None),
        PER_THREAD => (PER_THREAD, CURRENT.get(), Some(thread::current().id())),
        _ => (stream, 0, None),
    }
}

fn per_thread(stream: u64) -> u64 {
    if stream == 0 { PER_THREAD } else { stream }
}

impl Work {
    /// Returns whether the stream is being captured.
    pub fn capture(&mut self, stream: u64, node: Node) -> bool {
        self.captures
            .get_mut(&stream)
            .map(|nodes| nodes.as_mut().map(|nodes| nodes.push(node)))
            .is_some()
    }

    /// For a call that waits or asks. `stream` is the one that it names.
    pub fn disturb(&mut self, stream: Option<u64>) {
        let is_careless = CAPTURE_MODE.get() != RELAXED || matches!(stream, Some(0 | LEGACY));
        self.captures
            .iter_mut()
            .filter(|(it, _)| is_careless || Some(**it) == stream)
            .for_each(|(_, nodes)| *nodes = None);
    }

    pub fn end_context(&mut self, context: u64) {
        self.streams.retain(|_, mark| mark.context != context);
        self.events.retain(|_, mark| mark.context != context);
    }
}

impl Driver {
    fn start(&self) -> Answer<Mark> {
        Ok(Mark { context: CURRENT.get(), device: self.current()?, queued: 0 })
    }

    fn tail(&self, stream: u64) -> Answer<Mark> {
        let mark = self.work.streams.get(&key(stream));
        assert!(mark.is_some() || stream <= PER_THREAD, "the stream was destroyed");
        mark.map_or_else(|| self.start(), |mark| Ok(*mark))
    }

    fn event(&mut self, event: u64) -> &mut Mark {
        self.work.events.get_mut(&event).unwrap_or_else(|| std::process::abort())
    }

    /// Does the card's work up to now.
    fn advance(&self, device: usize) {
        let card = self.card(device);
        let left = |it: &Process| {
            it.on[card].queued.load(SeqCst).saturating_sub(it.on[card].done.load(SeqCst))
        };
        self.cards.alone(|| {
            let now: u64 = SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |it| it.as_nanos().try_into().unwrap_or(0));
            let mut time = now.saturating_sub(self.cards.shared.clocks[card].swap(now, SeqCst));
            let mut busy = self.cards.others(|it| left(it) > 0);
            busy.push(self.own);
            busy.sort_by_key(|it| left(it));
            for (at, process) in busy.iter().enumerate() {
                let slice = left(process).min(time / (busy.len() - at) as u64);
                process.on[card].done.fetch_add(slice, SeqCst);
                time -= slice;
            }
        });
    }

    fn has_passed(&self, mark: Mark) -> Answer {
        self.advance(mark.device);
        let arrivals = self.own.arrivals.load(SeqCst);
        let is_met = arrivals == 0
            || !self.cards.others(|it| it.arrivals.load(SeqCst) >= arrivals).is_empty();
        (is_met && self.holding(mark.device).done.load(SeqCst) >= mark.queued)
            .then_some(())
            .ok_or(NOT_READY)
    }

    pub fn launch(&mut self, length: u64, stream: u64) -> Answer {
        if self.work.capture(stream, Node::Kernel(length)) {
            return Ok(());
        }
        let mark = self.tail(stream)?;
        self.advance(mark.device);
        let is_rendezvous = length == RENDEZVOUS;
        self.own.arrivals.fetch_add(is_rendezvous.into(), SeqCst);
        let length = if is_rendezvous { 1 } else { length };
        let queued = self.holding(mark.device).queued.fetch_add(length, SeqCst) + length;
        self.work.streams.insert(key(stream), Mark { queued, ..mark });
        Ok(())
    }
}

fn wait(mark: Mark) -> Answer {
    while with(|it| it.has_passed(mark)) == Err(NOT_READY) {
        thread::sleep(Duration::from_micros(30));
    }
    Ok(())
}

/// A kernel of no length takes no lock, so that a benchmark shows what a hook adds.
fn launch(length: u64, stream: u64) -> Answer {
    if length == 0 {
        return Ok(());
    }
    let tail = with(|it| it.launch(length, stream).and_then(|()| it.tail(stream)))?;
    if tail.queued > QUEUE { wait(Mark { queued: tail.queued - QUEUE, ..tail }) } else { Ok(()) }
}

fn ask(stream: u64) -> Answer<Mark> {
    with(|it| {
        it.work.disturb(Some(stream));
        it.tail(stream)
    })
}

fn synchronise(stream: u64) -> Answer {
    wait(ask(stream)?).and_then(|()| with(Driver::at_synchronisation))
}

calls! {
    [cuLaunchKernel cuLaunchCooperativeKernel] (length: u64, _a: u32, _b: u32, _c: u32, _x: u32, _y: u32, _z: u32, _shared: u32, stream: u64)
        => launch(length, stream);
    [cuLaunchKernel_ptsz] (length: u64, _a: u32, _b: u32, _c: u32, _x: u32, _y: u32, _z: u32, _shared: u32, stream: u64)
        => launch(length, per_thread(stream));
    [cuLaunchKernelEx] (config: Ptr<[u64; 5]>, length: u64) => launch(length, config.get()?[4]);

    [cuStreamCreate] (out: Ptr<u64>) => with(|it| {
        let stream = it.handle();
        it.work.streams.insert(key(stream), it.start()?);
        out.set(stream)
    });
    [cuStreamDestroy_v2] (stream: u64) => with(|it| it.work.streams.remove(&key(stream)).map(drop).ok_or(INVALID_VALUE));
    [cuStreamQuery] (stream: u64) => ask(stream).and_then(|mark| with(|it| it.has_passed(mark)));
    [cuStreamSynchronize] (stream: u64) => synchronise(stream);
    [cuStreamSynchronize_ptsz] (stream: u64) => synchronise(per_thread(stream));

    [cuEventCreate] (out: Ptr<u64>) => with(|it| {
        let event = it.handle();
        it.work.events.insert(event, it.start()?);
        out.set(event)
    });
    [cuEventRecord] (event: u64, stream: u64) => with(|it| it.tail(stream).map(|mark| *it.event(event) = mark));
    [cuEventQuery] (event: u64) => with(|it| {
        it.work.disturb(None);
        let mark = *it.event(event);
        it.has_passed(mark)
    });
    [cuEventSynchronize] (event: u64) => with(|it| Ok(*it.event(event))).and_then(wait);
    [cuEventDestroy_v2] (event: u64) => with(|it| it.work.events.remove(&event).map_or_else(|| std::process::abort(), |_| Ok(())));

    [cuThreadExchangeStreamCaptureMode] (mode: Ptr<u32>) => mode.set(CAPTURE_MODE.replace(mode.get()?));
    [cuStreamBeginCapture_v2 cuStreamBeginRecaptureToGraph cuStreamBeginRecaptureToGraph_ptsz] (stream: u64) => with(|it| it.work.captures.insert(stream, Some(Vec::new())).map_or(Ok(()), |_| Err(INVALID_VALUE)));
    [cuStreamIsCapturing] (stream: u64, out: Ptr<u32>) => with(|it| out.set(it.work.captures.get(&stream).map_or(0, |it| if it.is_some() { 1 } else { 2 })));
    [cuStreamEndCapture] (stream: u64, out: Ptr<u64>) => with(|it| {
        let nodes = it.work.captures.remove(&stream).ok_or(INVALID_VALUE)?.ok_or(CAPTURE_SPOILT)?;
        out.set(it.add_graph(nodes))
    });

    // Not in the real driver: the nanoseconds of the current card that this process has had.
    [simDeviceTime] (out: Ptr<u64>) => with(|it| {
        it.advance(it.current()?);
        out.set(it.holding(it.current()?).done.load(SeqCst))
    });
}
