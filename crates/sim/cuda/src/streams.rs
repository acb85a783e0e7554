//! Streams and events, and the calls that put steps on a stream.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::driver::*;
use crate::graphs::Node;
use crate::work::{Point, Step, Stream};

const NOT_READY: u32 = 600;
pub const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

const COLLECTIVE: u64 = u64::MAX;
const BYTES_A_NANOSECOND: u64 = 25;

/// A launcher blocks beyond this many nanoseconds of work, as it does at a full queue.
const QUEUE: u64 = 20_000_000_000;

type Key = (u64, u64, Option<ThreadId>);

struct Event {
    context: u64,
    point: Point,
    /// The stream that began the capture in which it was recorded.
    capture: Option<u64>,
}

#[derive(Default)]
pub struct Streams {
    all: HashMap<Key, Stream>,
    events: HashMap<u64, Event>,
}

fn key(stream: u64) -> Key {
    match stream {
        0 | LEGACY => (LEGACY, CURRENT.get(), None),
        PER_THREAD => (PER_THREAD, CURRENT.get(), Some(thread::current().id())),
        _ => (stream, 0, None),
    }
}

fn per_thread(stream: u64) -> u64 {
    if stream == 0 { PER_THREAD } else { stream }
}

fn point(device: usize, queued: u64) -> Point {
    Point::new((device, queued).into())
}

impl Streams {
    pub fn end_context(&mut self, context: u64) {
        self.all.retain(|_, stream| stream.context != context);
        self.events.retain(|_, event| event.context != context);
    }
}

impl Driver {
    fn new_stream(&self) -> Answer<Stream> {
        Ok(Stream { context: CURRENT.get(), device: self.current()?, tail: 0, steps: [].into() })
    }

    fn stream(&mut self, stream: u64) -> Answer<&mut Stream> {
        if !self.streams.all.contains_key(&key(stream)) {
            assert!(stream <= PER_THREAD, "the stream was destroyed");
            self.streams.all.insert(key(stream), self.new_stream()?);
        }
        self.streams.all.get_mut(&key(stream)).ok_or(INVALID_VALUE)
    }

    fn event(&mut self, event: u64) -> &mut Event {
        self.streams.events.get_mut(&event).unwrap_or_else(|| std::process::abort())
    }

    fn move_all_on(&mut self) {
        let mut all = std::mem::take(&mut self.streams.all);
        all.values_mut().for_each(|stream| self.move_on(stream));
        self.streams.all = all;
    }

    fn add(&mut self, stream: u64, step: Step) -> Answer {
        self.stream(stream)?.steps.push_back(step);
        self.move_all_on();
        Ok(())
    }

    /// The point after all that the stream has now.
    fn end_of(&mut self, stream: u64) -> Answer<Point> {
        let point = Point::default();
        self.add(stream, Step::Record(point.clone())).and(Ok(point))
    }

    fn query(&mut self, point: &Point) -> Answer {
        self.move_all_on();
        self.has_passed(point).then_some(()).ok_or(NOT_READY)
    }

    pub fn launch(&mut self, length: u64, stream: u64) -> Answer {
        match length {
            _ if self.captures.add(stream, Node::Kernel(length)) => Ok(()),
            COLLECTIVE => self.add(stream, Step::Collective(None)),
            _ => self.add(stream, Step::Kernel(length)),
        }
    }
}

fn wait(point: Point) -> Answer {
    while with(|it| it.query(&point)) == Err(NOT_READY) {
        thread::sleep(Duration::from_micros(30));
    }
    Ok(())
}

/// A kernel of no length takes no lock, so that a benchmark shows what a hook adds.
fn launch(length: u64, stream: u64) -> Answer {
    if length == 0 {
        return Ok(());
    }
    let (device, tail) = with(|it| {
        it.launch(length, stream)?;
        it.stream(stream).map(|it| (it.device, it.tail))
    })?;
    if tail > QUEUE { wait(point(device, tail - QUEUE)) } else { Ok(()) }
}

fn synchronise(stream: u64) -> Answer {
    let end = with(|it| {
        it.captures.disturb(Some(stream));
        it.end_of(stream)
    });
    wait(end?).and_then(|()| with(Driver::at_synchronisation))
}

calls! {
    [cuLaunchKernel cuLaunchCooperativeKernel] (length: u64, _a: u32, _b: u32, _c: u32, _x: u32, _y: u32, _z: u32, _shared: u32, stream: u64)
        => launch(length, stream);
    [cuLaunchKernel_ptsz] (length: u64, _a: u32, _b: u32, _c: u32, _x: u32, _y: u32, _z: u32, _shared: u32, stream: u64)
        => launch(length, per_thread(stream));
    [cuLaunchKernelEx] (config: Ptr<[u64; 5]>, length: u64) => launch(length, config.get()?[4]);
    [cuLaunch cuLaunchGrid] (length: u64) => launch(length, LEGACY);
    [cuLaunchGridAsync] (length: u64, _a: u32, _b: u32, stream: u64) => launch(length, stream);
    [cuLaunchCooperativeKernelMultiDevice] (all: Ptr<[u64; 7]>, count: u32) => (0..count as usize).try_for_each(|at| {
        Ptr(all.0.wrapping_add(at)).get().and_then(|[length, .., stream, _]| launch(length, stream))
    });
    [cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2] (_to: u64, _from: u64, bytes: u64, stream: u64)
        => with(|it| it.add(stream, Step::Copy(bytes / BYTES_A_NANOSECOND, None)));
    [cuStreamWaitValue64_v2] (stream: u64, word: Option<&'static AtomicU64>, least: u64)
        => with(|it| it.add(stream, Step::WaitForValue(word.ok_or(INVALID_VALUE)?, least)));
    [cuStreamWaitEvent] (stream: u64, event: u64) => with(|it| match it.event(event) {
        &mut Event { capture: Some(origin), .. } => {
            it.captures.origins.insert(stream, origin);
            Ok(())
        }
        Event { point, .. } => {
            let step = Step::WaitForPoint(point.clone());
            it.add(stream, step)
        }
    });

    [cuStreamCreate] (out: Ptr<u64>) => with(|it| {
        let stream = it.handle();
        it.streams.all.insert(key(stream), it.new_stream()?);
        out.set(stream)
    });
    [cuStreamGetCtx] (stream: u64, out: Ptr<u64>) => with(|it| out.set(it.stream(stream)?.context));
    [cuStreamDestroy_v2] (stream: u64) => with(|it| it.streams.all.remove(&key(stream)).map(drop).ok_or(INVALID_VALUE));
    [cuStreamQuery] (stream: u64) => with(|it| {
        it.captures.disturb(Some(stream));
        it.move_all_on();
        let Stream { device, tail, steps, .. } = it.stream(stream)?;
        let end = if steps.is_empty() { point(*device, *tail) } else { Point::default() };
        it.has_passed(&end).then_some(()).ok_or(NOT_READY)
    });
    [cuStreamSynchronize] (stream: u64) => synchronise(stream);
    [cuStreamSynchronize_ptsz] (stream: u64) => synchronise(per_thread(stream));

    [cuEventCreate] (out: Ptr<u64>) => with(|it| {
        let (event, point) = (it.handle(), point(it.current()?, 0));
        it.streams.events.insert(event, Event { context: CURRENT.get(), point, capture: None });
        out.set(event)
    });
    [cuEventRecord] (event: u64, stream: u64) => with(|it| {
        let (point, capture) = (it.end_of(stream)?, it.captures.origins.get(&stream).copied());
        (it.event(event).point, it.event(event).capture) = (point, capture);
        Ok(())
    });
    [cuEventQuery] (event: u64) => with(|it| {
        let (point, capture) = (it.event(event).point.clone(), it.event(event).capture);
        it.captures.disturb(capture);
        it.query(&point)
    });
    [cuEventSynchronize] (event: u64) => with(|it| Ok(it.event(event).point.clone())).and_then(wait);
    [cuEventDestroy_v2] (event: u64) => with(|it| it.streams.events.remove(&event).map_or_else(|| std::process::abort(), |_| Ok(())));
}
