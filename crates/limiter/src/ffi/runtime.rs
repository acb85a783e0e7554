//! What stands in for Rust's standard library, and all that runs when a program starts.

use alloc::ffi::CString;
use core::alloc::{GlobalAlloc, Layout};
use core::ffi::{CStr, c_char};
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering};

use super::{libc, os, system};

struct Malloc;

#[cfg_attr(preloaded, global_allocator)]
static ALLOCATOR: Malloc = Malloc;

// SAFETY: malloc's blocks are aligned to 16 bytes, and no type here needs more.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: it takes any size.
        unsafe { libc::malloc(layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block is from `alloc`.
        unsafe { libc::free(block) }
    }

    unsafe fn realloc(&self, block: *mut u8, _: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block is from `alloc`.
        unsafe { libc::realloc(block, size) }
    }
}

/// Nothing unwinds. The lints leave only a failed `malloc` to get here.
#[cfg_attr(preloaded, panic_handler)]
fn panicked(_: &core::panic::PanicInfo) -> ! {
    os::write_error(b"aliquot: the limiter failed, probably for lack of host memory\n");
    libc::abort()
}

static NAMED_LIMITS: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

#[cfg(preloaded)]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

extern "C" fn at_start() {
    remember_limits();
    // Their first call may come from a signal handler, where no lookup is safe.
    _ = (system::next_ioctl(), system::next_fopen(), system::next_fopen64());
}

/// GCC's AddressSanitizer would end a program in which another library is loaded before it. That
/// guards its hooks of `malloc`, which the limiter leaves alone.
#[cfg_attr(preloaded, unsafe(no_mangle))]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// A program may clear its environment before it first calls the driver.
fn remember_limits() {
    let Ok(name) = CString::new(aliquot_usage::LIMITS_VARIABLE) else { return };
    // SAFETY: the name is a C string, and so is the value unless it is null.
    unsafe {
        let value = libc::secure_getenv(name.as_ptr());
        if !value.is_null() {
            NAMED_LIMITS.store(libc::strdup(value), Ordering::Release);
        }
    }
}

/// The path in `ALIQUOT_LIMITS`, as the program was started with it.
pub fn named_limits() -> Option<&'static [u8]> {
    // Another library's constructor can call the driver before ours has run.
    if NAMED_LIMITS.load(Ordering::Acquire).is_null() {
        remember_limits();
    }
    let value = NAMED_LIMITS.load(Ordering::Acquire);
    // SAFETY: it is a copy of a C string that is never freed.
    (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) }.to_bytes())
}

// The prebuilt `alloc` names the unwinder, and linking that would load libgcc into every process.
#[cfg(preloaded)]
core::arch::global_asm!(
    ".globl _Unwind_Resume, rust_eh_personality",
    ".hidden _Unwind_Resume, rust_eh_personality",
    ".set _Unwind_Resume, {never}",
    ".set rust_eh_personality, {never}",
    never = sym never_unwinds,
);

extern "C" fn never_unwinds() -> ! {
    libc::abort()
}
