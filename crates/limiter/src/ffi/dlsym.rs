//! `dlsym`, which is how the CUDA runtime first reaches the driver.
//!
//! glibc works out `RTLD_NEXT` and `RTLD_DEFAULT` from the return address. So any lookup that is
//! not for a hook is *jumped* to, and the limiter leaves no trace on the stack.

use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_void};
use core::sync::atomic::AtomicPtr;
use core::{mem, ptr};

use super::symbol::remembered;
use super::{hooks, libc};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

const FIRST_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn dlsym(_handle: *mut c_void, _name: *const c_char) -> *mut c_void {
    naked_asm!(
        "push rdi", "push rsi", "push rax", // The third aligns the stack.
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
        "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]",
        "bl {route}",
        "mov x16, x0", "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32",
        "br x16",
        route = sym route,
    )
}

/// Says where the call goes. It must not allocate: a `malloc` of the program's may be the caller.
unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the name is a C string, as `dlsym` demands.
    let is_hooked = || !name.is_null() && hooks::named(unsafe { CStr::from_ptr(name) }).is_some();
    // With RTLD_NEXT the loader finds our export by itself, if that comes next.
    if handle != libc::RTLD_NEXT && is_hooked() { swapping } else { next().unwrap_or(swapping) }
}

/// Asks the loader first, so that a program gets a hook only where it would have got the driver.
unsafe extern "C" fn swapping(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's, and the name is a C string.
    unsafe {
        let (Some(next), Some(hook)) = (next(), hooks::named(CStr::from_ptr(name))) else {
            return ptr::null_mut();
        };
        let real = hook.real.loaded();
        match next(handle, name) {
            answer if Some(answer) == real => hook.address(),
            // A program that probes for the driver must not take our export for it. The barrier
            // keeps this a call of ours, from which RTLD_NEXT starts.
            answer if answer == hook.address() && real.is_none() => core::hint::black_box(
                of_libc().map_or(ptr::null_mut(), |find| find(libc::RTLD_NEXT, name)),
            ),
            answer => answer,
        }
    }
}

/// The `dlsym` that the program would have had, which may be another library's hook.
fn next() -> Option<Dlsym> {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: the name is a C string, and whatever has that name has that type.
    unsafe {
        mem::transmute(remembered(&NEXT, || Some(of_libc()?(libc::RTLD_NEXT, c"dlsym".as_ptr())))?)
    }
}

pub fn of_libc() -> Option<Dlsym> {
    static OF_LIBC: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: the names are C strings, and whatever has that name has that type.
    unsafe {
        let find = || match libc::ALIQUOT_DLVSYM {
            Some(dlvsym) => {
                Some(dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr()))
            }
            None => of_musl(),
        };
        mem::transmute(remembered(&OF_LIBC, find)?)
    }
}

/// musl has no `dlvsym`, so its own table of symbols is read. A handle there is a `link_map`.
unsafe fn of_musl() -> Option<*mut c_void> {
    const NAMES: usize = 5;
    const SYMBOLS: usize = 6;

    #[repr(C)]
    struct LinkMap(*mut u8, *const c_char, *const [usize; 2]);
    #[repr(C)]
    struct ElfSymbol(u32, u32, usize, usize);

    // SAFETY: these are the ELF layouts, and musl has a `dlsym`, so each search ends.
    unsafe {
        let LinkMap(base, _, dynamic) =
            libc::dlopen(c"libc.so".as_ptr(), libc::RTLD_LAZY).cast::<LinkMap>().as_ref()?;
        let entries = (0..).map(|at| *dynamic.add(at)).take_while(|[tag, _]| *tag != 0);
        let table = |wanted| {
            entries.clone().find(|[tag, _]| *tag == wanted).map(|[_, offset]| base.add(offset))
        };
        let (names, symbols) = (table(NAMES)?, table(SYMBOLS)?.cast::<ElfSymbol>());
        let is_dlsym =
            |it: &&ElfSymbol| CStr::from_ptr(names.add(it.0 as usize).cast()) == c"dlsym";
        (0..).map(|at| &*symbols.add(at)).find(is_dlsym).map(|it| base.add(it.2).cast())
    }
}
