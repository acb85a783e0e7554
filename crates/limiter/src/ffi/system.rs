//! The functions of the C library that the limiter cannot link. Before glibc 2.34 they are in
//! libraries of their own, which a process that reaches the driver has, and others may lack.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::sync::atomic::{AtomicPtr, Ordering};
use core::{mem, ptr};

use super::{elf, libc};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
pub type Fopen = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut c_void;
pub type Ioctl = unsafe extern "C" fn(c_int, u64, *mut c_void) -> c_int;
type Thread = extern "C" fn(*mut c_void) -> *mut c_void;

#[inline]
pub fn remembered(
    cell: &AtomicPtr<c_void>,
    find: impl FnOnce() -> Option<*mut c_void>,
) -> Option<*mut c_void> {
    let known = Some(cell.load(Ordering::Acquire)).filter(|it| !it.is_null());
    known.or_else(|| find().inspect(|found| cell.store(*found, Ordering::Release)))
}

/// A failure of ours must not show in the program's `dlerror`.
pub fn quietly(answer: *mut c_void) -> Option<*mut c_void> {
    if answer.is_null() {
        dlerror().map(|clear| clear());
    }
    Some(answer).filter(|it| !it.is_null())
}

/// The C library's own, whatever else has the name.
fn own(name: &CStr) -> Option<*mut c_void> {
    elf::find_map(|object| {
        let soname = object.soname().unwrap_or(object.path()).to_bytes();
        let file = soname.rsplit(|it| *it == b'/').next()?;
        let parts: [&[u8]; 4] = [b"libc.", b"libdl.", b"libpthread.", b"ld-musl"];
        parts.iter().any(|it| file.starts_with(it)).then(|| object.function(name))?
    })
}

// Stable Rust has no weak symbols of its own.
core::arch::global_asm!(
    ".weak dlvsym",
    ".pushsection .data.rel.ro.aliquot, \"aw\"",
    ".balign 8",
    ".globl ALIQUOT_DLVSYM",
    ".hidden ALIQUOT_DLVSYM",
    "ALIQUOT_DLVSYM: .quad dlvsym",
    ".popsection",
);

unsafe extern "C" {
    safe static ALIQUOT_DLVSYM:
        Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void>;
}

/// For those of the loader. A sanitiser calls `dlsym` as it starts, and then its own
/// `dl_iterate_phdr` does not work yet.
fn of_loader(name: &CStr) -> Option<*mut c_void> {
    let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: both are C strings.
    let found = ALIQUOT_DLVSYM
        .map(|find| unsafe { find(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr()) });
    found.filter(|it| !it.is_null()).or_else(|| own(name))
}

/// The one that the program would get, or would get without us. It may be a sanitiser's.
fn bound(scope: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    dlsym().and_then(|find| quietly(unsafe { find(scope, name.as_ptr()) })).or_else(|| own(name))
}

fn first(name: &CStr) -> Option<*mut c_void> {
    bound(libc::RTLD_DEFAULT, name)
}

fn next(name: &CStr) -> Option<*mut c_void> {
    bound(libc::RTLD_NEXT, name)
}

macro_rules! functions {
    ($($function:ident = $find:ident($name:literal): $kind:ty;)*) => {$(
        #[inline]
        pub fn $function() -> Option<$kind> {
            static KNOWN: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            let address = remembered(&KNOWN, || $find($name))?;
            // SAFETY: whatever has that name has that type.
            Some(unsafe { mem::transmute::<*mut c_void, $kind>(address) })
        }
    )*};
}

functions! {
    dlsym = of_loader(c"dlsym"): Dlsym;
    dlerror = of_loader(c"dlerror"): extern "C" fn() -> *const c_char;
    dlopen = first(c"dlopen"): unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
    dlclose = first(c"dlclose"): unsafe extern "C" fn(*mut c_void) -> c_int;
    register_atfork = own(c"__register_atfork"): unsafe extern "C" fn(usize, usize, extern "C" fn(), usize) -> c_int;
    pthread_create = first(c"pthread_create"): unsafe extern "C" fn(&mut usize, *const c_void, Thread, *mut c_void) -> c_int;
    pthread_detach = first(c"pthread_detach"): unsafe extern "C" fn(usize) -> c_int;
    pthread_key_create = first(c"pthread_key_create"): extern "C" fn(&mut c_uint, libc::Callback) -> c_int;
    pthread_getspecific = first(c"pthread_getspecific"): unsafe extern "C" fn(c_uint) -> *mut c_void;
    pthread_setspecific = first(c"pthread_setspecific"): unsafe extern "C" fn(c_uint, *mut c_void) -> c_int;
    next_dlsym = next(c"dlsym"): Dlsym;
    next_fopen = next(c"fopen"): Fopen;
    next_fopen64 = next(c"fopen64"): Fopen;
    next_ioctl = next(c"ioctl"): Ioctl;
}
