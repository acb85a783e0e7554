//! A library that keeps a function of the driver in a global variable of the same name, as CUEW does.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{c_char, c_int};

type Allocate = unsafe extern "C" fn(&mut u64, u64) -> u32;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    fn dlsym(library: usize, name: *const c_char) -> Option<Allocate>;
}

#[unsafe(no_mangle)]
static mut cuMemAlloc_v2: Option<Allocate> = None;

#[unsafe(no_mangle)]
extern "C" fn namesake_load() -> u32 {
    // SAFETY: these are C strings, and only one thread calls.
    unsafe {
        cuMemAlloc_v2 = dlsym(dlopen(c"libcuda.so.1".as_ptr(), 1), c"cuMemAlloc_v2".as_ptr())
    };
    0
}

#[unsafe(no_mangle)]
extern "C" fn namesake_allocation(bytes: u64) -> u32 {
    // SAFETY: it is the driver's function, and only one thread calls.
    unsafe { cuMemAlloc_v2.map_or(999, |allocate| allocate(&mut 0, bytes)) }
}
