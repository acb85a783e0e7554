//! Finds the driver's own functions. The limiter does not link the driver, and may run with none.

use core::ffi::{CStr, c_void};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use super::{dlsym, libc};

pub struct Library {
    name: &'static CStr,
    handle: AtomicPtr<c_void>,
}

pub static CUDA: Library = Library::new(c"libcuda.so.1");
pub static NVML: Library = Library::new(c"libnvidia-ml.so.1");

impl Library {
    const fn new(name: &'static CStr) -> Self {
        Self { name, handle: AtomicPtr::new(ptr::null_mut()) }
    }

    /// It is never closed, so the addresses that were found in it stay good.
    fn open(&self, flags: i32) -> Option<*mut c_void> {
        // SAFETY: the name is a C string.
        let open = || unsafe { libc::dlopen(self.name.as_ptr(), libc::RTLD_LAZY | flags) };
        remembered(&self.handle, || quietly(open()))
    }
}

pub struct Symbol {
    library: &'static Library,
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
    /// The driver is too old to have it.
    is_missing: AtomicBool,
}

impl Symbol {
    /// `name` ends in a zero byte.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let name = match CStr::from_bytes_until_nul(name.as_bytes()) {
            Ok(name) => name,
            Err(_) => c"",
        };
        Self {
            library,
            name,
            address: AtomicPtr::new(ptr::null_mut()),
            is_missing: AtomicBool::new(false),
        }
    }

    /// If the program has loaded the driver, and that has it.
    #[inline]
    pub fn loaded(&self) -> Option<*mut c_void> {
        remembered(&self.address, || self.find_in_library())
    }

    #[cold]
    fn find_in_library(&self) -> Option<*mut c_void> {
        if self.is_missing.load(Ordering::Relaxed) {
            return None;
        }
        let found = self.find(self.library.open(libc::RTLD_NOLOAD)?);
        self.is_missing.store(found.is_none(), Ordering::Relaxed);
        found
    }

    /// For a call that must go somewhere. The program may have meant a stub that loads the driver.
    #[inline]
    pub fn needed(&self) -> Option<*mut c_void> {
        let anywhere = || self.find(libc::RTLD_NEXT).or_else(|| self.find(self.library.open(0)?));
        self.loaded().or_else(|| remembered(&self.address, anywhere))
    }

    #[cold]
    fn find(&self, handle: *mut c_void) -> Option<*mut c_void> {
        // SAFETY: the handle is the loader's, and the name is a C string.
        quietly(unsafe { dlsym::of_libc()?(handle, self.name.as_ptr()) })
    }
}

#[inline]
pub fn remembered(
    cell: &AtomicPtr<c_void>,
    find: impl FnOnce() -> Option<*mut c_void>,
) -> Option<*mut c_void> {
    let known = Some(cell.load(Ordering::Acquire)).filter(|it| !it.is_null());
    known.or_else(|| find().inspect(|found| cell.store(*found, Ordering::Release)))
}

/// A failure of ours must not show in the program's `dlerror`.
fn quietly(answer: *mut c_void) -> Option<*mut c_void> {
    if answer.is_null() {
        libc::dlerror();
    }
    Some(answer).filter(|it| !it.is_null())
}
