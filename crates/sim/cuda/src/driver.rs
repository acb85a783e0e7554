//! One process's devices and contexts.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use crate::cards::{self, Cards, Holding, Process};
use crate::{capture, facts, graphs, memory, streams};

pub type Answer<T = ()> = Result<T, u32>;
pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
pub const NOT_SUPPORTED: u32 = 801;

pub const MIB: u64 = 1 << 20;

/// As on an A100.
const MULTIPROCESSORS: u32 = 108;
const THREADS_EACH: u32 = 2048;
const CONTEXT_BYTES: u64 = 300 * MIB;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ptr<T>(pub *mut T);

impl<T: Copy> Ptr<T> {
    pub fn get(self) -> Answer<T> {
        // SAFETY: the caller passes one `T`, or null.
        unsafe { self.0.as_ref() }.copied().ok_or(INVALID_VALUE)
    }

    pub fn set(self, value: T) -> Answer {
        // SAFETY: the caller passes room for one `T`, or null.
        unsafe { self.0.as_mut() }.map(|it| *it = value).ok_or(INVALID_VALUE)
    }
}

pub struct Context {
    pub device: usize,
    /// Of a primary one.
    users: Option<u32>,
    stack: u64,
}

pub struct Driver {
    pub cards: &'static Cards,
    pub own: &'static Process,
    /// The machine's card for each ordinal, and its size.
    visible: Vec<(usize, u64)>,
    last_handle: u64,
    pub contexts: HashMap<u64, Context>,
    pub memory: memory::Memory,
    pub streams: streams::Streams,
    pub captures: capture::Captures,
    pub graphs: graphs::Graphs,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    pub static CURRENT: Cell<u64> = const { Cell::new(0) };
}

pub fn with<T>(call: impl FnOnce(&mut Driver) -> Answer<T>) -> Answer<T> {
    call(DRIVER.lock().unwrap_or_else(PoisonError::into_inner).as_mut().ok_or(NOT_INITIALIZED)?)
}

fn start() -> Option<Driver> {
    let cards = cards::get().filter(|_| facts::reload("nvml.facts"))?;
    let chosen = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let chosen = chosen.map(|list| list.split(',').map_while(|it| it.parse().ok()).collect());
    let order: Vec<usize> = chosen.unwrap_or_else(|| (0..cards::MAX_CARDS).collect());
    let sized = |card| Some((card, facts::get(&format!("gpus/{card}/memory_total_bytes"))?));
    let own = cards.join()?;
    let (last_handle, contexts, memory, streams, captures, graphs) = Default::default();
    Some(Driver {
        cards,
        own,
        visible: order.into_iter().map_while(sized).collect(),
        last_handle,
        contexts,
        memory,
        streams,
        captures,
        graphs,
    })
}

impl Driver {
    /// Far enough apart to be addresses.
    pub fn handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle << 38
    }

    fn device(&self, ordinal: u32) -> Answer<usize> {
        Some(ordinal as usize).filter(|it| *it < self.visible.len()).ok_or(INVALID_DEVICE)
    }

    pub fn current(&self) -> Answer<usize> {
        self.contexts.get(&CURRENT.get()).map(|it| it.device).ok_or(INVALID_CONTEXT)
    }

    pub fn card(&self, device: usize) -> usize {
        self.visible[device].0
    }

    pub fn holding(&self, device: usize) -> &'static Holding {
        &self.own.on[self.card(device)]
    }

    pub fn free(&self, device: usize) -> u64 {
        let bytes = |it: &Process| it.on[self.card(device)].bytes.load(SeqCst);
        let others = self.cards.others(|it| bytes(it) > 0).into_iter();
        self.visible[device].1.saturating_sub(others.chain([self.own]).map(bytes).sum())
    }

    /// Changes something's size on the card from `old` to `new`.
    pub fn resize(&self, device: usize, old: u64, new: u64) -> Answer {
        if new > old && new - old > self.free(device) {
            return Err(OUT_OF_MEMORY);
        }
        self.holding(device).bytes.fetch_add(new.wrapping_sub(old), SeqCst);
        Ok(())
    }

    fn begin(&mut self, ordinal: u32, users: Option<u32>) -> Answer<u64> {
        let (device, handle) = (self.device(ordinal)?, self.handle());
        self.allocate_in(handle, device, CONTEXT_BYTES)?;
        self.contexts.insert(handle, Context { device, users, stack: 1024 });
        Ok(handle)
    }

    fn end(&mut self, context: u64) -> Answer {
        self.free_all_of(context);
        self.streams.end_context(context);
        self.contexts.remove(&context).map(drop).ok_or(INVALID_CONTEXT)
    }

    fn primary(&mut self, ordinal: u32) -> Option<(u64, &mut u32)> {
        let mut of_device =
            self.contexts.iter_mut().filter(|(_, it)| it.device == ordinal as usize);
        of_device.find_map(|(handle, it)| Some((*handle, it.users.as_mut()?)))
    }
}

calls! {
    [cuInit] () => {
        let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
        *driver = driver.take().or_else(start);
        driver.as_ref().map(drop).ok_or(100)
    };
    [cuDriverGetVersion] (out: Ptr<u32>) => out.set(13010);
    [cuDeviceGetCount] (out: Ptr<u32>) => with(|it| out.set(it.visible.len().try_into().unwrap_or(0)));
    [cuDeviceGet] (out: Ptr<u32>, ordinal: u32) => with(|it| it.device(ordinal).and(out.set(ordinal)));
    [cuDeviceTotalMem_v2] (out: Ptr<u64>, ordinal: u32) => with(|it| out.set(it.visible[it.device(ordinal)?].1));
    [cuDeviceGetUuid cuDeviceGetUuid_v2] (out: Ptr<[u8; 16]>, ordinal: u32) => with(|it| {
        let uuid: String = facts::get(&format!("gpus/{}/uuid", it.card(it.device(ordinal)?))).ok_or(INVALID_DEVICE)?;
        out.set(u128::from_str_radix(&uuid.replace("GPU", "").replace('-', ""), 16).or(Err(INVALID_DEVICE))?.to_be_bytes())
    });
    [cuDeviceGetAttribute] (out: Ptr<u32>, attribute: u32) => out.set(match attribute {
        16 => MULTIPROCESSORS,
        39 => THREADS_EACH,
        _ => 0,
    });
    [cuMemGetInfo_v2] (free: Ptr<u64>, total: Ptr<u64>) => with(|it| free.set(it.free(it.current()?)).and(total.set(it.visible[it.current()?].1)));

    [cuDevicePrimaryCtxRetain] (out: Ptr<u64>, ordinal: u32) => with(|it| match it.primary(ordinal) {
        Some((handle, users)) => out.set(handle).map(|()| *users += 1),
        None => out.set(it.begin(ordinal, Some(1))?),
    });
    [cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2] (ordinal: u32) => with(|it| {
        let (handle, users) = it.primary(ordinal).ok_or(INVALID_CONTEXT)?;
        *users -= 1;
        if *users == 0 { it.end(handle) } else { Ok(()) }
    });
    [cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2] (ordinal: u32)
        => with(|it| it.primary(ordinal).map(|(handle, _)| handle).map_or(Ok(()), |handle| it.end(handle)));
    [cuDevicePrimaryCtxGetState] (ordinal: u32, flags: Ptr<u32>, active: Ptr<u32>)
        => with(|it| flags.set(0).and(active.set(it.primary(ordinal).is_some().into())));
    [cuCtxCreate_v3] (out: Ptr<u64>, _affinity: u64, _count: u32, _flags: u32, ordinal: u32)
        => with(|it| out.set(it.begin(ordinal, None).inspect(|context| CURRENT.set(*context))?));
    [cuCtxDestroy cuCtxDestroy_v2] (context: u64) => with(|it| it.end(context));
    [cuCtxSetCurrent] (context: u64) => with(|it| {
        assert!(context == 0 || it.contexts.contains_key(&context), "the context was destroyed");
        CURRENT.set(context);
        Ok(())
    });
    [cuCtxGetCurrent] (out: Ptr<u64>) => out.set(CURRENT.get());
    [cuCtxGetDevice] (out: Ptr<u32>) => with(|it| out.set(it.current()?.try_into().unwrap_or(0)));
    [cuCtxGetLimit] (out: Ptr<u64>) => with(|it| out.set(it.contexts.get(&CURRENT.get()).ok_or(INVALID_CONTEXT)?.stack));
    [cuCtxSetLimit] (_limit: u32, stack: u64) => with(|it| {
        let (device, context) = (it.current()?, CURRENT.get());
        let more = stack.checked_sub(it.contexts[&context].stack).ok_or(NOT_SUPPORTED)?;
        it.allocate_in(context, device, more * u64::from(MULTIPROCESSORS * THREADS_EACH))?;
        it.contexts.entry(context).and_modify(|it| it.stack = stack);
        Ok(())
    });
}
