//! A stand-in for `libnvidia-ml.so.1` that answers from a machine file.
//!
//! Names, layouts and codes are those of `nvml.h`. Every function trusts its caller's pointers
//! as the real library does, which is the safety contract of them all.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod facts;

use std::ffi::{c_char, c_uint};
use std::str::FromStr;

type Code = c_uint;
const SUCCESS: Code = 0;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const INSUFFICIENT_SIZE: Code = 7;
const DRIVER_NOT_LOADED: Code = 9;
const GPU_IS_LOST: Code = 15;

/// The card's index plus one, so that it is never null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(usize);

impl Handle {
    fn fact<T: FromStr>(self, name: &str) -> Result<T, Code> {
        let card = format!("gpus/{}", self.0.wrapping_sub(1));
        facts::get::<String>(&format!("{card}/uuid")).ok_or(INVALID_ARGUMENT)?;
        if facts::get(&format!("{card}/lost")) == Some(true) {
            return Err(GPU_IS_LOST);
        }
        facts::get(&format!("{card}/{name}")).ok_or(NOT_SUPPORTED)
    }
}

unsafe fn put<T>(out: *mut T, answer: Result<T, Code>) -> Code {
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
    if facts::reload() { SUCCESS } else { DRIVER_NOT_LOADED }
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
    nvmlDeviceGetCount_v2() -> c_uint = count();
    nvmlDeviceGetHandleByIndex_v2(index: c_uint) -> Handle = handle(index);
    nvmlDeviceGetMinorNumber(card: Handle) -> c_uint = card.fact("minor");
    nvmlDeviceGetMemoryInfo_v2(card: Handle) -> MemoryV2 = memory(card);
    nvmlDeviceGetPciInfo_v3(card: Handle) -> PciInfo = pci_info(card);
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
    facts::reload().then(|| facts::get("gpus/length").unwrap_or(0)).ok_or(DRIVER_NOT_LOADED)
}

fn handle(index: c_uint) -> Result<Handle, Code> {
    let card = Handle(index as usize + 1);
    card.fact::<String>("uuid").map(|_| card)
}

#[repr(C)]
pub struct MemoryV2 {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

fn memory(card: Handle) -> Result<MemoryV2, Code> {
    let total = card.fact("memory_total_bytes")?;
    Ok(MemoryV2 { version: 40 | 2 << 24, total, reserved: 0, free: total, used: 0 })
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

fn pci_info(card: Handle) -> Result<PciInfo, Code> {
    let id: String = card.fact("pci_bus_id")?;
    let mut numbers = id.split([':', '.']).map(|hex| c_uint::from_str_radix(hex, 16).unwrap_or(0));
    let [domain, bus, device] = [(); 3].map(|()| numbers.next().unwrap_or(0));
    let (legacy_bus_id, bus_id) = (c_string(id.get(4..).unwrap_or("")), c_string(&id));
    Ok(PciInfo { legacy_bus_id, domain, bus, device, device_id: 0x10de, subsystem_id: 0, bus_id })
}

fn c_string<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
}
