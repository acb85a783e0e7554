//! `dlsym`, which is how the CUDA runtime first reaches the driver.
//!
//! glibc works out `RTLD_NEXT` and `RTLD_DEFAULT` from the return address. So any lookup that is
//! not for a hook is *jumped* to, and the limiter leaves no trace on the stack.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_void};
use core::ptr;

use super::system::{self, Dlsym};
use super::{hooks, libc, namesakes};

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn dlsym(_handle: *mut c_void, _name: *const c_char) -> *mut c_void {
    naked_asm!(
        "mov rdx, [rsp]", "push rdi", "push rsi", "push rax", // The third aligns the stack.
        "call {route}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        route = sym route,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn dlsym(_handle: *mut c_void, _name: *const c_char) -> *mut c_void {
    naked_asm!(
        "mov x2, x30", "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]",
        "bl {route}",
        "mov x16, x0", "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32",
        "br x16",
        route = sym route,
    )
}

/// Says where the call goes. It must not allocate: a `malloc` of the program's may be the caller.
unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: usize) -> Dlsym {
    // SAFETY: the name is a C string, as `dlsym` demands.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    // With RTLD_NEXT the loader finds our export by itself, if that comes next.
    if let Some(name) = name.filter(|it| handle != libc::RTLD_NEXT && hooks::is_of_driver(it)) {
        namesakes::give_back(caller);
        if hooks::named(name).is_some() {
            return swapping;
        }
    }
    system::next_dlsym().unwrap_or(swapping)
}

/// Asks the loader first, so that a program gets a hook only where it would have got the driver.
unsafe extern "C" fn swapping(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's, and the name is a C string.
    unsafe {
        let (Some(next), Some(hook)) = (system::next_dlsym(), hooks::named(CStr::from_ptr(name)))
        else {
            return ptr::null_mut();
        };
        match next(handle, name) {
            answer if answer.is_null() => answer,
            // A program that probes for the driver must not take our export for it. The barrier
            // keeps this a call of ours, from which RTLD_NEXT starts.
            answer if answer == hook.address() && hook.real.loaded().is_none() => {
                core::hint::black_box(
                    system::dlsym().map_or(ptr::null_mut(), |find| find(libc::RTLD_NEXT, name)),
                )
            }
            answer => hook.in_place_of(answer),
        }
    }
}
