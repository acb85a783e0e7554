//! A preloaded stand-in for `/dev/kfd` and libdrm, on which the real ROCm runtime starts, allocates
//! and makes queues. Nothing is computed. `KFD_TOPOLOGY` names what stands for the topology in sysfs.
//!
//! Every function trusts its caller's pointers as the real one does.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

const GPU: u32 = 4242;
const VRAM: u64 = 65520 << 20;

const NO_MEMORY: c_int = 12;

unsafe extern "C" {
    fn dlsym(library: isize, name: *const c_char) -> usize;
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    fn ftruncate(file: c_int, size: u64) -> c_int;
    fn __errno_location() -> &'static mut c_int;
}

struct Kfd {
    /// The bytes of the card, by handle.
    allocations: BTreeMap<u64, u64>,
    /// The ends of the ranges that the card may take, by their starts.
    ranges: Vec<(u64, u64)>,
    /// The first units of each queue, which has them all until it is given a mask.
    masks: Vec<u128>,
    last_number: u32,
    next_offset: u64,
    has_xnack: bool,
}

static DESCRIPTOR: AtomicI32 = AtomicI32::new(-2);
static KFD: Mutex<Kfd> = Mutex::new(Kfd {
    allocations: BTreeMap::new(),
    ranges: Vec::new(),
    masks: Vec::new(),
    last_number: 0,
    next_offset: 1 << 24,
    has_xnack: false,
});

fn kfd() -> MutexGuard<'static, Kfd> {
    KFD.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next(name: &CStr, [a, b, c]: [usize; 3]) -> usize {
    type Function = unsafe extern "C" fn(usize, usize, usize) -> usize;
    // SAFETY: the arguments are those of the function of that name, which ignores spare ones.
    unsafe { std::mem::transmute::<usize, Function>(dlsym(-1, name.as_ptr()))(a, b, c) }
}

/// Something that can be mapped at any offset.
fn device() -> c_int {
    // SAFETY: the name is a C string.
    unsafe {
        let file = memfd_create(c"gpu".as_ptr(), 0);
        ftruncate(file, 1 << 44);
        file
    }
}

fn text<'a>(path: *const c_char) -> &'a str {
    // SAFETY: the caller passes a C string.
    unsafe { CStr::from_ptr(path) }.to_str().unwrap_or_default()
}

fn in_topology(function: &CStr, path: *const c_char, more: usize) -> usize {
    let moved = text(path)
        .split_once("/kfd/kfd/topology")
        .and_then(|(_, rest)| CString::new(std::env::var("KFD_TOPOLOGY").ok()? + rest).ok());
    next(function, [moved.as_deref().map_or(path, CStr::as_ptr).addr(), more, 0])
}

#[unsafe(no_mangle)]
extern "C" fn fopen(path: *const c_char, mode: usize) -> usize {
    in_topology(c"fopen", path, mode)
}

#[unsafe(no_mangle)]
extern "C" fn opendir(path: *const c_char) -> usize {
    in_topology(c"opendir", path, 0)
}

#[unsafe(no_mangle)]
extern "C" fn open(path: *const c_char, flags: usize, mode: usize) -> usize {
    let is_kfd = text(path) == "/dev/kfd";
    if !is_kfd && !text(path).starts_with("/dev/dri/") {
        return next(c"open", [path.addr(), flags, mode]);
    }
    let file = device();
    is_kfd.then(|| DESCRIPTOR.store(file, SeqCst));
    file.unsigned_abs() as usize
}

#[unsafe(no_mangle)]
extern "C" fn munmap(start: usize, bytes: usize) -> usize {
    kfd().ranges.retain(|(from, _)| !(start as u64..(start + bytes) as u64).contains(from));
    next(c"munmap", [start, bytes, 0])
}

/// A request's structure, which is read by the offsets of `kfd_ioctl.h`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Fields(*mut u8);

impl Fields {
    fn get<T>(self, offset: usize) -> T {
        // SAFETY: the structure has a `T` there.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }

    fn set<T>(self, offset: usize, value: T) {
        // SAFETY: the structure has a `T` there.
        unsafe { self.0.add(offset).cast::<T>().write_unaligned(value) }
    }
}

impl Kfd {
    fn held(&self) -> u64 {
        self.allocations.values().sum()
    }

    fn answer(&mut self, request: u32, it: Fields) -> Result<(), c_int> {
        self.last_number += 1;
        match request & 0xff {
            // The version.
            0x01 => it.set(0, [1u32, 16]),
            // A new queue.
            0x02 => {
                it.set(48 + 4, u32::try_from(self.masks.len()).unwrap_or(0));
                it.set(24, self.next_offset);
                self.masks.push(u128::MAX);
            }
            // The clocks.
            0x05 => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
                let now = u64::try_from(now).unwrap_or(0);
                it.set(0, [now, now, now, 1_000_000_000]);
            }
            // A new event.
            0x08 => it.set(24, [self.last_number % 4096; 2]),
            // The tiling.
            0x12 => it.set(28, 0x2a11_4042_u32),
            // The ranges of addresses.
            0x14 => {
                let [first, second] = [1u64 << 48, 2 << 48];
                let size = u64::from(u32::MAX);
                let apertures = [
                    first,
                    first + size,
                    second,
                    second + size,
                    1 << 24,
                    (1 << 47) - 1,
                    GPU.into(),
                ];
                it.get::<Fields>(0).set(0, apertures);
                it.set(8, 1u32);
            }
            // An allocation.
            0x16 => {
                let (bytes, handle) = (it.get::<u64>(8), u64::from(self.last_number));
                let on_card = if it.get::<u32>(36) & 1 == 1 { bytes } else { 0 };
                (self.held() + on_card <= VRAM).then_some(()).ok_or(NO_MEMORY)?;
                self.allocations.insert(handle, on_card);
                it.set(16, [handle, self.next_offset]);
                self.next_offset += bytes.next_multiple_of(4096);
            }
            0x17 => _ = self.allocations.remove(&it.get(0)),
            // A mapping or an unmapping, which succeeds for each card.
            0x18 | 0x19 => it.set(20, it.get::<u32>(16)),
            // A mask.
            0x1a => {
                let words = (0..(it.get::<u32>(4) as usize / 32).min(4))
                    .map(|at| u128::from(it.get::<Fields>(8).get::<u32>(4 * at)) << (32 * at));
                self.masks[it.get::<u32>(0) as usize] = words.sum();
            }
            0x20 => self.shared_memory(it),
            0x21 if it.get::<i32>(0) < 0 => it.set(0, i32::from(self.has_xnack)),
            0x21 => self.has_xnack = it.get::<i32>(0) > 0,
            0x23 => it.set(0, VRAM - self.held()),
            _ => {}
        }
        Ok(())
    }

    fn shared_memory(&mut self, it: Fields) {
        const ACCESS: u32 = 2;
        const NO_ACCESS: u32 = 4;
        let ([start, bytes], [is_question, count]) =
            (it.get::<[u64; 2]>(0), it.get::<[u32; 2]>(16));
        for at in (0..count as usize)
            .map(|at| 24 + 8 * at)
            .filter(|at| it.get::<[u32; 2]>(*at) == [ACCESS, GPU])
        {
            if is_question == 0 {
                self.ranges.push((start, start + bytes));
            } else if !self.ranges.iter().any(|(from, to)| *from <= start && start + bytes <= *to) {
                it.set(at, NO_ACCESS);
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ioctl(file: c_int, request: u32, argument: Fields) -> isize {
    const WAIT_FOR_EVENTS: u32 = 0x0c;
    const TIMED_OUT: u32 = 1;
    if file != DESCRIPTOR.load(SeqCst) {
        return next(
            c"ioctl",
            [file.cast_unsigned() as usize, request as usize, argument.0.addr()],
        )
        .cast_signed();
    } else if request & 0xff == WAIT_FOR_EVENTS {
        std::thread::sleep(Duration::from_millis(20));
        argument.set(20, TIMED_OUT);
        return 0;
    }
    // SAFETY: it is this thread's.
    kfd()
        .answer(request, argument)
        .map_err(|errno| unsafe { *__errno_location() = errno })
        .map_or(-1, |()| 0)
}

/// Not in the real driver: what the process has of the card, what it may yet move there, whether
/// XNACK is on, and the units of its last queue.
#[unsafe(no_mangle)]
extern "C" fn kfd_state(out: &mut [u64; 5]) -> c_int {
    let kfd = kfd();
    let (managed, mask) = (
        kfd.ranges.iter().map(|(from, to)| to - from).sum(),
        kfd.masks.last().copied().unwrap_or(0),
    );
    let [low, high] =
        [mask & u128::from(u64::MAX), mask >> 64].map(|it| it.try_into().unwrap_or(0));
    *out = [kfd.held(), managed, kfd.has_xnack.into(), low, high];
    0
}

#[unsafe(export_name = "drmOpenRender")]
extern "C" fn open_render_node() -> c_int {
    device()
}

/// A handle is a descriptor of its own.
#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_initialize(_: c_int, _: usize, _: usize, handle: &mut i64) -> c_int {
    *handle = device().into();
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_get_fd(handle: c_int) -> c_int {
    handle
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_device_deinitialize() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_get_marketing_name() -> *const c_char {
    c"AMD Instinct MI210".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn amdgpu_query_gpu_info(_: usize, info: &mut [u32; 100]) -> c_int {
    const FAMILY: u32 = 141;
    *info = std::array::from_fn(|at| if at == 3 { FAMILY } else { 0 });
    0
}
