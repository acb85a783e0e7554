//! A library that wraps a function by `RTLD_NEXT`. Under a careless `dlsym` hook it finds itself.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn dlsym(library: usize, name: *const c_char) -> extern "C" fn(c_int) -> c_int;
}

#[unsafe(no_mangle)]
extern "C" fn toascii(letter: c_int) -> c_int {
    // SAFETY: the C library has the function, with this type.
    (unsafe { dlsym(usize::MAX, c"toascii".as_ptr()) })(letter) + 1000
}
