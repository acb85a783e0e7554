//! NVML.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::{cards, facts, mig_state};

/// How many MIG devices a card can have.
pub const POSITIONS: usize = 16;

pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const INVALID_ARGUMENT: Code = 2;
pub const NOT_SUPPORTED: Code = 3;
const NOT_FOUND: Code = 6;
const TIMEOUT: Code = 10;
const INSUFFICIENT_SIZE: Code = 7;
const DRIVER_NOT_LOADED: Code = 9;
const GPU_IS_LOST: Code = 15;

/// A card, or one of its MIG devices, which also stands for that device's GPU and compute instance.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(usize);

impl Handle {
    /// Go takes a small number in a pointer for a corrupt one.
    const BASE: usize = 1 << 24;

    fn new(card: usize, instance: Option<usize>) -> Result<Self, Code> {
        let handle = Self(Self::BASE | card << 8 | instance.map_or(0, |position| position + 1));
        handle.fact::<String>("uuid").map(|_| handle)
    }

    fn card(self) -> usize {
        self.0 >> 8 & 0xffff
    }

    fn is_instance(self) -> bool {
        self.0 & 0xff != 0
    }

    pub fn parent(self) -> Self {
        Self(self.0 & !0xff)
    }

    pub fn at(self, position: usize) -> Self {
        Self(self.parent().0 | (position + 1))
    }

    pub fn path(self, name: &str) -> String {
        match self.0 & 0xff {
            0 => format!("gpus/{}/{name}", self.card()),
            position => format!("gpus/{}/mig_devices/{}/{name}", self.card(), position - 1),
        }
    }

    pub fn fact<T: FromStr>(self, name: &str) -> Result<T, Code> {
        if facts::get(&self.parent().path("lost")) == Some(true) {
            return Err(GPU_IS_LOST);
        }
        facts::get(&self.path(name)).ok_or(if name == "uuid" { NOT_FOUND } else { NOT_SUPPORTED })
    }

    /// One with no compute instance is no MIG device, and has no UUID.
    pub fn gpu_instances(self) -> impl Iterator<Item = Self> {
        (0..POSITIONS).map(move |it| self.at(it)).filter(|it| it.fact::<c_uint>("gi_id").is_ok())
    }

    /// The first of the card's instances that has all these facts.
    pub fn instance_with(self, wanted: &[(&str, c_uint)]) -> Result<Self, Code> {
        self.gpu_instances()
            .find(|it| wanted.iter().all(|(name, value)| it.fact(name) == Ok(*value)))
            .ok_or(NOT_SUPPORTED)
    }
}

/// With no list it only counts. Like the real calls of this kind, it trusts the list to be long enough.
pub unsafe fn put_list<T>(out: *mut T, count: *mut c_uint, answer: Result<Vec<T>, Code>) -> Code {
    let length = answer.as_ref().map(|it| it.len().try_into().unwrap_or(0)).map_err(|code| *code);
    // SAFETY: the caller passes room for a count, and for all that there can be.
    unsafe {
        let all = answer.into_iter().flatten().enumerate().filter(|_| !out.is_null());
        all.for_each(|(at, each)| out.add(at).write(each));
        put(count, length)
    }
}

pub unsafe fn put<T>(out: *mut T, answer: Result<T, Code>) -> Code {
    match answer {
        Ok(_) if out.is_null() => INVALID_ARGUMENT,
        Ok(value) => {
            // SAFETY: the caller passes room for one `T`.
            unsafe { out.write(value) };
            SUCCESS
        }
        Err(code) => code,
    }
}

unsafe fn put_text(out: *mut c_char, room: c_uint, answer: Result<String, Code>) -> Code {
    match answer {
        Ok(text) if text.len() >= room as usize => INSUFFICIENT_SIZE,
        Ok(text) => {
            // SAFETY: the caller passes `room` bytes, and the text and its end fit in them.
            unsafe {
                out.copy_from(text.as_ptr().cast(), text.len());
                out.add(text.len()).write(0);
            }
            SUCCESS
        }
        Err(code) => code,
    }
}

/// Declares functions that write one value through their last argument.
macro_rules! answers {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $out:ty = $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind,)* out: *mut $out) -> Code {
            let answer = $answer;
            // SAFETY: the caller's pointer, passed on.
            unsafe { put(out, answer) }
        }
    )*};
}

/// Declares functions that write a string into a buffer.
macro_rules! texts {
    ($($name:ident($($argument:ident: $kind:ty),*) = $answer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind,)* out: *mut c_char, room: c_uint) -> Code {
            let answer = $answer;
            // SAFETY: the caller's buffer and its size, passed on.
            unsafe { put_text(out, room, answer) }
        }
    )*};
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Code {
    if mig_state::reload() { SUCCESS } else { DRIVER_NOT_LOADED }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> Code {
    SUCCESS
}

texts! {
    nvmlSystemGetDriverVersion() = facts::get("driver_version").ok_or(NOT_SUPPORTED);
    nvmlDeviceGetName(card: Handle) = card.fact("name");
    nvmlDeviceGetUUID(card: Handle) = card.fact("uuid");
}

answers! {
    nvmlSystemGetCudaDriverVersion() -> c_int = facts::get("cuda_driver_version").ok_or(NOT_SUPPORTED);
    nvmlSystemGetCudaDriverVersion_v2() -> c_int = facts::get("cuda_driver_version").ok_or(NOT_SUPPORTED);
    nvmlDeviceGetCount_v2() -> c_uint = count();
    nvmlDeviceGetHandleByIndex_v2(index: c_uint) -> Handle = Handle::new(index as usize, None);
    nvmlDeviceGetMinorNumber(card: Handle) -> c_uint = card.fact("minor");
    nvmlDeviceGetIndex(card: Handle) -> c_uint = card.card().try_into().map_err(|_| NOT_SUPPORTED);
    nvmlDeviceGetMemoryInfo(card: Handle) -> [u64; 3] = card.fact("memory_total_bytes").map(|total| [total, total, 0]);
    nvmlDeviceGetMemoryInfo_v2(device: Handle) -> MemoryV2 = memory_v2(device);
    nvmlDeviceGetPciInfo_v3(card: Handle) -> PciInfo = card.fact("pci_bus_id").map(pci_info);
    nvmlDeviceGetGpuFabricInfo(card: Handle) -> Fabric = fabric(card);
    nvmlDeviceGetTotalEccErrors(card: Handle, _kind: c_uint, _counter: c_uint) -> u64 = card.fact("uncorrected_ecc_errors");

    nvmlDeviceGetNvLinkState(card: Handle, link: c_uint) -> c_uint = far_end(card, link).map(|_| 1);
    nvmlDeviceGetNvLinkRemotePciInfo_v2(card: Handle, link: c_uint) -> PciInfo = far_end(card, link).map(pci_info);
    nvmlDeviceGetNvLinkRemoteDeviceType(card: Handle, link: c_uint) -> c_uint = far_end(card, link).map(|end| if end == "switch" { 2 } else { 0 });

    nvmlDeviceGetMaxMigDeviceCount(card: Handle) -> c_uint = Ok(card.fact("mig_devices/length").unwrap_or(0).max(7));
    nvmlDeviceGetMigDeviceHandleByIndex(card: Handle, position: c_uint) -> Handle = Handle::new(card.card(), Some(position as usize));
    nvmlDeviceIsMigDeviceHandle(device: Handle) -> c_uint = Ok(device.is_instance().into());
    nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle) -> Handle = Handle::new(device.card(), None);
    nvmlDeviceGetAttributes_v2(device: Handle) -> Attributes = attributes(device);
    nvmlDeviceGetGpuInstanceId(device: Handle) -> c_uint = device.fact("gi_id");
    nvmlDeviceGetComputeInstanceId(device: Handle) -> c_uint = device.fact("ci_id");
    nvmlDeviceGetGpuInstanceById(card: Handle, id: c_uint) -> Handle = card.instance_with(&[("gi_id", id)]);
    nvmlGpuInstanceGetComputeInstanceById(parent: Handle, id: c_uint) -> Handle = parent.fact("gi_id").and_then(|gi| parent.instance_with(&[("gi_id", gi), ("ci_id", id)]));
    nvmlGpuInstanceGetInfo(it: Handle) -> Info<1> = info(it, "gi_id", "gi_profile_id");
    nvmlComputeInstanceGetInfo_v2(it: Handle) -> Info<2> = info(it, "ci_id", "ci_profile");


    nvmlEventSetCreate() -> usize = Ok(new_event_set());
    nvmlDeviceGetSupportedEventTypes(_card: Handle) -> u64 = Ok(XID | DOUBLE_BIT_ECC);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCudaComputeCapability(
    card: Handle,
    major: *mut c_int,
    minor: *mut c_int,
) -> Code {
    // SAFETY: the caller's pointers, passed on.
    unsafe {
        put(major, card.fact("compute_capability/0"))
            .max(put(minor, card.fact("compute_capability/1")))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigMode(
    card: Handle,
    current: *mut c_uint,
    pending: *mut c_uint,
) -> Code {
    let mode = card.fact::<String>("mig_mode").and_then(|mode| match mode.as_str() {
        "enabled" => Ok(1),
        "disabled" => Ok(0),
        _ => Err(NOT_SUPPORTED),
    });
    // SAFETY: the caller's pointers, passed on.
    unsafe { put(current, mode).max(put(pending, mode)) }
}

fn count() -> Result<c_uint, Code> {
    mig_state::reload().then(|| facts::get("gpus/length").unwrap_or(0)).ok_or(DRIVER_NOT_LOADED)
}

fn far_end(card: Handle, link: c_uint) -> Result<String, Code> {
    card.fact(&format!("nvlinks/{link}"))
}

#[repr(C)]
pub struct Fabric {
    cluster: [u8; 16],
    status: Code,
    clique: c_uint,
    state: u8,
}

fn fabric(card: Handle) -> Result<Fabric, Code> {
    let hex = card.fact::<String>("fabric/cluster_uuid")?.replace('-', "");
    Ok(Fabric {
        cluster: u128::from_str_radix(&hex, 16).unwrap_or(0).to_be_bytes(),
        status: card.fact("fabric/status")?,
        clique: card.fact("fabric/clique_id")?,
        state: card.fact("fabric/state")?,
    })
}

#[repr(C)]
pub struct Attributes([c_uint; 8], u64);

fn attributes(device: Handle) -> Result<Attributes, Code> {
    let names =
        ["multiprocessors", "copy", "decoder", "encoder", "jpeg", "ofa", "gi_slices", "ci_slices"];
    Ok(Attributes(names.map(|name| device.fact(name).unwrap_or(0)), device.fact("memory_mib")?))
}

/// The handles above an instance, its id, its profile's id, and its placement.
#[repr(C)]
pub struct Info<const N: usize>([Handle; N], [c_uint; 4]);

fn info<const N: usize>(instance: Handle, id: &str, profile: &str) -> Result<Info<N>, Code> {
    let card = Handle::new(instance.card(), None)?;
    let [start, slices] = ["start", "slices"].map(|name| instance.fact(name).unwrap_or(0));
    let above = std::array::from_fn(|at| if at == 0 { card } else { instance });
    Ok(Info(above, [instance.fact(id)?, instance.fact(profile)?, start, slices]))
}

/// The version, and then the total, reserved, free and used bytes.
#[repr(C)]
pub struct MemoryV2(c_uint, [u64; 4]);

fn memory_v2(device: Handle) -> Result<MemoryV2, Code> {
    let total: u64 = device
        .fact("memory_total_bytes")
        .or_else(|_| device.fact("memory_mib").map(|it: u64| it << 20))?;
    let used: u64 = processes(device).map(|Process(_, bytes, _)| bytes).sum();
    let reserved: u64 = device.fact("memory_reserved_bytes").unwrap_or(0);
    Ok(MemoryV2(2 << 24 | 40, [total, reserved, total.saturating_sub(reserved + used), used]))
}

/// The id, the bytes in use, and the ids of its MIG instance.
#[repr(C)]
pub struct Process(c_uint, u64, [c_uint; 2]);

pub fn processes(device: Handle) -> impl Iterator<Item = Process> + Clone {
    let described = (0..).map_while(move |at| {
        let field = |name| device.fact::<c_uint>(&format!("processes/{at}/{name}")).ok();
        Some(Process(field("pid")?, u64::from(field("memory_mib")?) << 20, [c_uint::MAX; 2]))
    });
    let bytes = move |it: &cards::Process| {
        it.on.get(device.card()).map_or(0, |it| it.bytes.load(Ordering::SeqCst))
    };
    let running = cards::get()
        .filter(|_| !device.is_instance())
        .map(|cards| cards.others(|it| bytes(it) > 0));
    let pid = |it: &cards::Process| it.pid.load(Ordering::SeqCst).try_into().unwrap_or(0);
    described.chain(
        running.into_iter().flatten().map(move |it| Process(pid(it), bytes(it), [c_uint::MAX; 2])),
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Handle) -> Code {
    // SAFETY: the caller passes a string, and room for a handle.
    unsafe {
        let wanted = std::ffi::CStr::from_ptr(uuid).to_string_lossy().into_owned();
        let mut cards = (0..).map_while(|card| Handle::new(card, None).ok());
        put(out, cards.find(|card| card.fact("uuid").as_ref() == Ok(&wanted)).ok_or(NOT_FOUND))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    device: Handle,
    count: *mut c_uint,
    out: *mut Process,
) -> Code {
    PROCESS_LISTS.fetch_add(1, Ordering::SeqCst);
    let time = device.fact("process_list_microseconds").unwrap_or(0);
    std::thread::sleep(std::time::Duration::from_micros(time));
    // SAFETY: the caller passes a count, and room for that many processes.
    unsafe { put_all(out, count, processes(device).collect()) }
}

static PROCESS_LISTS: AtomicU64 = AtomicU64::new(0);

/// Not in the real library: how often this process has asked for that list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSimProcessLists(out: *mut u64) -> Code {
    // SAFETY: the caller passes room for the count.
    unsafe { put(out, Ok(PROCESS_LISTS.load(Ordering::SeqCst))) }
}

/// A cgroup's directory, and its soft and hard limits. The getter also gives what it uses.
#[repr(C)]
pub struct MemoryLimits(*const c_char, u64, u64);

/// They are only remembered. As in driver 615, the directory must be a cgroup's.
static MEMORY_LIMITS: Mutex<Vec<(Handle, PathBuf, u64)>> = Mutex::new(Vec::new());

unsafe fn cgroup(device: Handle, limits: &MemoryLimits) -> Result<PathBuf, Code> {
    device.fact::<bool>("cgroup_limits").ok().filter(|it| *it).ok_or(NOT_SUPPORTED)?;
    // SAFETY: the caller passes a string.
    let path = PathBuf::from(&*unsafe { CStr::from_ptr(limits.0) }.to_string_lossy());
    path.join("cgroup.controllers").exists().then_some(path).ok_or(INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceSetMemoryLimits_v1(
    device: Handle,
    limits: &MemoryLimits,
) -> Code {
    let mut all = MEMORY_LIMITS.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the caller's pointer, passed on.
    unsafe { cgroup(device, limits) }
        .map(|path| all.push((device, path, limits.2)))
        .err()
        .unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMemoryLimits_v1(
    device: Handle,
    limits: &mut MemoryLimits,
) -> Code {
    let all = MEMORY_LIMITS.lock().unwrap_or_else(PoisonError::into_inner);
    let hard =
        |path| all.iter().rfind(|it| it.0 == device && it.1 == path).map_or(u64::MAX, |it| it.2);
    // SAFETY: the caller's pointer, passed on.
    unsafe { cgroup(device, limits) }.map(|path| limits.2 = hard(path)).err().unwrap_or(SUCCESS)
}

unsafe fn put_all<T>(out: *mut T, count: *mut c_uint, all: Vec<T>) -> Code {
    // SAFETY: the caller passes a count, and room for that many.
    unsafe {
        if all.len() > count.replace(all.len().try_into().unwrap_or(0)) as usize {
            return INSUFFICIENT_SIZE;
        }
        all.into_iter().enumerate().for_each(|(at, each)| out.add(at).write(each));
    }
    SUCCESS
}

/// Every process both computes and draws.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v2(
    device: Handle,
    count: *mut c_uint,
    out: *mut Process,
) -> Code {
    // SAFETY: the caller's pointers, passed on.
    unsafe { nvmlDeviceGetComputeRunningProcesses_v2(device, count, out) }
}

/// The id, the time in microseconds, and the percentages of compute, memory, encoder and decoder.
#[repr(C)]
pub struct Sample(c_uint, u64, [c_uint; 4]);

/// Like the real driver, it has none for a MIG instance, and leaves out idle processes.
fn samples(device: Handle, time: u64) -> Result<Vec<Sample>, Code> {
    let sample = |at| {
        let field = |name| device.fact::<c_uint>(&format!("processes/{at}/{name}")).ok();
        Some(Sample(field("pid")?, time, [field("busy_percent").unwrap_or(0), 0, 0, 0]))
    };
    let busy = (0..).map_while(sample).filter(|Sample(_, _, [compute, ..])| *compute > 0);
    if device.is_instance() { Err(NOT_SUPPORTED) } else { Ok(busy.collect()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUtilizationRates(
    device: Handle,
    out: *mut [c_uint; 2],
) -> Code {
    let rates = |all: Vec<Sample>| [all.iter().map(|it| it.2[0]).sum::<c_uint>().min(100), 0];
    // SAFETY: the caller passes room for the two rates.
    unsafe { put(out, samples(device, 0).map(rates)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    device: Handle,
    out: *mut Sample,
    count: *mut c_uint,
    since: u64,
) -> Code {
    match samples(device, since.saturating_add(1)) {
        Ok(all) if all.is_empty() => NOT_FOUND,
        // SAFETY: the caller passes a count, and room for that many samples.
        Ok(all) => unsafe { put_all(out, count, all) },
        Err(code) => code,
    }
}

const DOUBLE_BIT_ECC: u64 = 2;
const XID: u64 = 8;

/// The position of the next of the machine's `events`, and a bit for each subscribed card.
static NEXT_EVENT: AtomicUsize = AtomicUsize::new(0);
static SUBSCRIBED: AtomicU64 = AtomicU64::new(0);

/// Like the real one, it sees only what happens from now on.
fn new_event_set() -> usize {
    NEXT_EVENT.store(facts::get("events/length").unwrap_or(0), Ordering::Relaxed);
    SUBSCRIBED.store(0, Ordering::Relaxed);
    Handle::BASE
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(card: Handle, _kinds: u64, _set: usize) -> Code {
    SUBSCRIBED.fetch_or(1 << (card.card() % 64), Ordering::Relaxed);
    SUCCESS
}

#[repr(C)]
pub struct Event(Handle, u64, u64, [c_uint; 2]);

fn next_event() -> Result<Event, Code> {
    loop {
        let at = NEXT_EVENT.load(Ordering::Relaxed);
        let field = |name| facts::get::<c_uint>(&format!("events/{at}/{name}"));
        let card = field("gpu").ok_or(TIMEOUT)? as usize;
        NEXT_EVENT.store(at + 1, Ordering::Relaxed);
        if SUBSCRIBED.load(Ordering::Relaxed) & 1 << (card % 64) != 0 {
            let (kind, xid) = field("xid").map_or((DOUBLE_BIT_ECC, 0), |xid| (XID, xid.into()));
            let instance = ["gi_id", "ci_id"].map(|name| field(name).unwrap_or(c_uint::MAX));
            return Ok(Event(Handle(Handle::BASE | card << 8), kind, xid, instance));
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlEventSetWait_v2(
    _set: usize,
    out: *mut Event,
    _timeout: c_uint,
) -> Code {
    // SAFETY: the caller's pointer, passed on.
    unsafe { put(out, next_event()) }
}

#[repr(C)]
pub struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    device_id: c_uint,
    subsystem_id: c_uint,
    bus_id: [u8; 32],
}

fn pci_info(id: String) -> PciInfo {
    let mut numbers = id.split([':', '.']).map(|hex| c_uint::from_str_radix(hex, 16).unwrap_or(0));
    let [domain, bus, device] = [(); 3].map(|()| numbers.next().unwrap_or(0));
    let (legacy_bus_id, bus_id) = (c_string(id.get(4..).unwrap_or("")), c_string(&id));
    PciInfo { legacy_bus_id, domain, bus, device, device_id: 0x10de, subsystem_id: 0, bus_id }
}

fn c_string<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
}
