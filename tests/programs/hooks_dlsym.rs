//! A library that hooks `dlsym` as profilers do. It answers the name `seven` itself.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> usize;

unsafe extern "C" {
    fn dlvsym(library: usize, name: *const c_char, version: *const c_char) -> Dlsym;
}

extern "C" fn seven() -> u32 {
    7
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: usize, name: *const c_char) -> usize {
    // SAFETY: the caller passes what `dlsym` takes, and glibc has had this version since 2.34.
    unsafe {
        if CStr::from_ptr(name) == c"seven" {
            return seven as *const () as usize;
        }
        dlvsym(usize::MAX, c"dlsym".as_ptr(), c"GLIBC_2.34".as_ptr())(library, name)
    }
}
