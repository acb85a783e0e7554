//! Lookups, answered as the real driver answers them.

use std::ffi::{CStr, c_char};

use crate::driver::*;

/// A name, whether it is for per-thread streams, and from which version on it means this function.
type Row = (&'static str, bool, i32, unsafe extern "C" fn());

#[cfg(stand_in)]
include!(concat!(env!("OUT_DIR"), "/lookups.rs"));
#[cfg(not(stand_in))]
static TABLE: &[Row] = &[];

fn look_up(
    name: Ptr<c_char>,
    out: Ptr<usize>,
    version: i32,
    flags: u64,
    status: Option<Ptr<u32>>,
) -> Answer {
    if version > 13010 {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller passes a string.
    let name = unsafe { CStr::from_ptr(name.0) }.to_bytes();
    let rows = || TABLE.iter().filter(|row| row.0.as_bytes() == name);
    let is_per_thread = flags == 2 && rows().any(|row| row.1);
    let found = rows().rfind(|row| row.1 == is_per_thread && row.2 <= version);
    let miss = if rows().next().is_some() { 2 } else { 1 };
    _ = status.map(|status| status.set(if found.is_some() { 0 } else { miss }));
    out.set(found.map_or(0, |row| row.3 as usize))
}

calls! {
    [cuGetProcAddress] (name: Ptr<c_char>, out: Ptr<usize>, version: i32, flags: u64) => look_up(name, out, version, flags, None);
    [cuGetProcAddress_v2] (name: Ptr<c_char>, out: Ptr<usize>, version: i32, flags: u64, status: Ptr<u32>)
        => look_up(name, out, version, flags, Some(status));
    [cuGetExportTable] () => Err(NOT_SUPPORTED);
}
