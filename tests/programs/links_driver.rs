//! A library that calls the driver by linking to it, as parts of PyTorch do.
#![allow(unsafe_code)]

unsafe extern "C" {
    safe fn cuMemAlloc_v2(address: &mut u64, bytes: u64) -> u32;
}

#[unsafe(no_mangle)]
extern "C" fn linked_allocation(bytes: u64) -> u32 {
    cuMemAlloc_v2(&mut 0, bytes)
}
