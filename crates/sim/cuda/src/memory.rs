//! Allocations, virtual memory and pools.

use std::collections::HashMap;

use crate::driver::*;
use crate::graphs::Node;

const PAGE: u64 = 2 * MIB;
const POOL_CHUNK: u64 = 32 * MIB;

/// Two words that mean nothing here, then the kind of place and its id.
pub type Placing = [u32; 4];

pub fn device_of(placing: Placing) -> Option<usize> {
    [1, 6].contains(&placing[2]).then_some(placing[3] as usize & 0xff)
}

struct Block {
    /// `None` if it takes nothing of the card from this process.
    device: Option<usize>,
    bytes: u64,
    context: u64,
    references: u32,
}

#[derive(Default)]
pub struct Pool {
    device: Option<usize>,
    pub reserved: u64,
    pub used: u64,
    kept: u64,
}

#[derive(Default)]
pub struct Memory {
    blocks: HashMap<u64, Block>,
    /// The real driver gives an address out again at once.
    spare_addresses: Vec<u64>,
    mappings: HashMap<u64, u64>,
    pools: HashMap<u64, Pool>,
    /// The pool and the size of each address that is from one.
    pooled: HashMap<u64, (u64, u64)>,
}

/// The handles of a device's own two pools.
fn default_pool(device: usize) -> u64 {
    0x1000 + device as u64
}
pub fn graph_pool(device: usize) -> u64 {
    0x2000 + device as u64
}

impl Driver {
    fn block(&mut self, context: u64, device: Option<usize>, bytes: u64) -> Answer<u64> {
        let unit = if bytes > MIB { PAGE } else { 512 };
        let bytes = bytes.checked_next_multiple_of(unit).ok_or(OUT_OF_MEMORY)?;
        device.map_or(Ok(()), |device| self.resize(device, 0, bytes))?;
        let address = self.memory.spare_addresses.pop().unwrap_or_else(|| self.handle());
        self.memory.blocks.insert(address, Block { device, bytes, context, references: 1 });
        Ok(address)
    }

    pub fn allocate_in(&mut self, context: u64, device: usize, bytes: u64) -> Answer<u64> {
        self.block(context, Some(device), bytes)
    }

    fn allocate(&mut self, bytes: u64) -> Answer<u64> {
        self.allocate_in(CURRENT.get(), self.current()?, bytes)
    }

    pub fn release(&mut self, address: u64) -> Answer {
        if let Some((pool, bytes)) = self.memory.pooled.remove(&address) {
            self.pool(pool).used -= bytes;
            return Ok(());
        }
        let block = self.memory.blocks.get_mut(&address).ok_or(INVALID_VALUE)?;
        block.references -= 1;
        if let Block { references: 0, device, bytes, .. } = *block {
            self.memory.blocks.remove(&address);
            self.memory.spare_addresses.push(address);
            device.map_or(Ok(()), |device| self.resize(device, bytes, 0))?;
        }
        Ok(())
    }

    fn retain(&mut self, handle: u64) -> Answer {
        self.memory.blocks.get_mut(&handle).map(|block| block.references += 1).ok_or(INVALID_VALUE)
    }

    pub fn free_all_of(&mut self, context: u64) {
        let its: Vec<_> = self
            .memory
            .blocks
            .iter()
            .filter(|(_, it)| it.context == context)
            .map(|(at, _)| *at)
            .collect();
        its.into_iter().for_each(|address| _ = self.release(address));
    }

    pub fn pool(&mut self, handle: u64) -> &mut Pool {
        assert!(
            handle < 0x3000 || self.memory.pools.contains_key(&handle),
            "the pool was destroyed"
        );
        let kept = if handle >= graph_pool(0) { u64::MAX } else { 0 };
        self.memory.pools.entry(handle).or_insert(Pool {
            device: Some((handle & 0xff) as usize),
            kept,
            ..Pool::default()
        })
    }

    pub fn draw(&mut self, handle: u64, address: u64, bytes: u64) -> Answer {
        let Pool { device, reserved, used, .. } = *self.pool(handle);
        let wanted = reserved.max((used + bytes).next_multiple_of(POOL_CHUNK));
        device.map_or(Ok(()), |device| self.resize(device, reserved, wanted))?;
        (self.pool(handle).reserved, self.pool(handle).used) = (wanted, used + bytes);
        self.memory.pooled.insert(address, (handle, bytes));
        Ok(())
    }

    pub fn trim(&mut self, handle: u64, kept: u64) -> Answer {
        let Pool { device, reserved, used, .. } = *self.pool(handle);
        let left = reserved.min(used.next_multiple_of(POOL_CHUNK).max(kept));
        self.pool(handle).reserved = left;
        device.map_or(Ok(()), |device| self.resize(device, reserved, left))
    }

    pub fn at_synchronisation(&mut self) -> Answer {
        let pools: Vec<_> =
            self.memory.pools.iter().map(|(handle, pool)| (*handle, pool.kept)).collect();
        pools.into_iter().try_for_each(|(handle, kept)| self.trim(handle, kept))
    }

    fn allocate_on(&mut self, stream: u64, pool: Option<u64>, bytes: u64) -> Answer<u64> {
        let (device, address) = (self.current()?, self.handle());
        if !self.captures.add(stream, Node::Allocation { device, address, bytes }) {
            self.draw(pool.unwrap_or(default_pool(device)), address, bytes)?;
        }
        Ok(address)
    }
}

/// Of floats. The words are the width, the height, and in 3D the depth.
fn texels(shape: &[u64]) -> u64 {
    shape.iter().map(|size| *size.max(&1)).product::<u64>() * 4
}

calls! {
    [cuMemAlloc_v2] (out: Ptr<u64>, bytes: u64) => with(|it| out.get().and_then(|_| out.set(it.allocate(bytes)?)));
    [cuMemAllocPitch_v2] (out: Ptr<u64>, pitch: Ptr<u64>, width: u64, height: u64)
        => with(|it| pitch.set(width.next_multiple_of(512)).and(out.set(it.allocate(pitch.get()? * height)?)));
    [cuMemAllocManaged] (out: Ptr<u64>, bytes: u64) => with(|it| out.set(it.block(CURRENT.get(), None, bytes)?));
    [cuMemAllocHost_v2 cuMemHostAlloc cuIpcOpenMemHandle_v2 cuMemImportFromShareableHandle] (out: Ptr<u64>)
        => with(|it| out.set(it.block(0, None, 0)?));
    [cuArrayCreate_v2] (out: Ptr<u64>, shape: Ptr<[u64; 2]>) => with(|it| out.set(it.allocate(texels(&shape.get()?))?));
    [cuArray3DCreate_v2 cuMipmappedArrayCreate] (out: Ptr<u64>, shape: Ptr<[u64; 3]>) => with(|it| out.set(it.allocate(texels(&shape.get()?))?));
    [cuModuleLoadData cuModuleLoadDataEx cuLibraryGetModule] (out: Ptr<u64>, image: Ptr<u64>) => with(|it| out.set(it.allocate(image.get()?)?));
    [cuMemFree_v2 cuMemFreeHost cuIpcCloseMemHandle cuArrayDestroy cuMipmappedArrayDestroy cuModuleUnload cuMemRelease] (address: u64)
        => with(|it| it.release(address));

    [cuMemCreate] (out: Ptr<u64>, bytes: u64, placing: Ptr<Placing>) => with(|it| out.set(it.block(0, device_of(placing.get()?), bytes)?));
    [cuMemAddressReserve] (out: Ptr<u64>) => with(|it| out.set(it.handle()));
    [cuMemMap] (address: u64, _bytes: u64, _offset: u64, handle: u64)
        => with(|it| it.retain(handle).map(|()| _ = it.memory.mappings.insert(address, handle)));
    [cuMemUnmap] (address: u64) => with(|it| it.memory.mappings.remove(&address).ok_or(INVALID_VALUE).and_then(|handle| it.release(handle)));
    [cuMemRetainAllocationHandle] (out: Ptr<u64>, address: u64) => with(|it| {
        let handle = *it.memory.mappings.get(&address).ok_or(INVALID_VALUE)?;
        it.retain(handle).and(out.set(handle))
    });

    [cuMemAllocAsync cuMemAllocAsync_ptsz] (out: Ptr<u64>, bytes: u64, stream: u64) => with(|it| out.set(it.allocate_on(stream, None, bytes)?));
    [cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz] (out: Ptr<u64>, bytes: u64, pool: u64, stream: u64)
        => with(|it| out.set(it.allocate_on(stream, Some(pool), bytes)?));
    [cuMemFreeAsync cuMemFreeAsync_ptsz] (address: u64, stream: u64)
        => with(|it| if it.captures.add(stream, Node::Free(address)) { Ok(()) } else { it.release(address) });
    [cuDeviceGetDefaultMemPool cuDeviceGetMemPool] (out: Ptr<u64>, ordinal: u32) => out.set(default_pool(ordinal as usize));
    [cuMemPoolCreate] (out: Ptr<u64>, placing: Ptr<Placing>) => with(|it| {
        let handle = it.handle();
        it.memory.pools.insert(handle, Pool { device: device_of(placing.get()?), ..Pool::default() });
        out.set(handle)
    });
    [cuMemGetDefaultMemPool cuMemGetMemPool] (out: Ptr<u64>, place: Ptr<[u32; 2]>) => with(|it| {
        let (handle, [kind, id]) = (it.handle(), place.get()?);
        it.memory.pools.insert(handle, Pool { device: device_of([0, 0, kind, id]), ..Pool::default() });
        out.set(handle)
    });
    [cuMemPoolDestroy] (pool: u64) => with(|it| it.trim(pool, 0).map(|()| _ = it.memory.pools.remove(&pool)));
    [cuMemPoolTrimTo] (pool: u64, kept: u64) => with(|it| it.trim(pool, kept));
    [cuMemPoolSetAttribute] (pool: u64, _threshold: u32, kept: Ptr<u64>) => with(|it| kept.get().map(|kept| it.pool(pool).kept = kept));
    [cuMemPoolGetAttribute] (pool: u64, attribute: u32, out: Ptr<u64>) => with(|it| {
        it.captures.disturb(None);
        match attribute {
            5 => out.set(it.pool(pool).reserved),
            7 => out.set(it.pool(pool).used),
            _ => Err(NOT_SUPPORTED),
        }
    });
}
