//! Finds the driver's own functions. The limiter does not link the driver, and may run with none.
//!
//! A program may try one copy of the driver, close it, and use another. So until it really uses
//! one, the limiter follows its lookups, keeps no copy loaded, and remembers no address.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use super::system::{self, quietly, remembered};
use super::{elf, libc};

pub struct Library {
    soname: &'static CStr,
    /// The path of the copy in which the program last looked.
    latest: AtomicPtr<c_char>,
    /// Of the copy that is in use. It is never closed, so the addresses found in it stay good.
    handle: AtomicPtr<c_void>,
}

pub static CUDA: Library = Library::new(c"libcuda.so.1");
pub static NVML: Library = Library::new(c"libnvidia-ml.so.1");

fn open(path: *const c_char, flags: c_int) -> Option<*mut c_void> {
    if path.is_null() {
        return None;
    }
    // SAFETY: the path is a C string.
    quietly(unsafe { system::dlopen()?(path, libc::RTLD_LAZY | flags) })
}

impl Library {
    const fn new(soname: &'static CStr) -> Self {
        let (latest, handle) = (AtomicPtr::new(ptr::null_mut()), AtomicPtr::new(ptr::null_mut()));
        Self { soname, latest, handle }
    }

    /// Takes note of the copy that `address` is in. Returns whether it is in any.
    pub fn follow(&self, address: *mut c_void) -> bool {
        let note = |object: &elf::Object| {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: it is null, or a copy of a C string that is never freed.
            unsafe {
                if latest.is_null() || CStr::from_ptr(latest) != object.path() {
                    self.latest.store(libc::strdup(object.path().as_ptr()), Ordering::Release);
                }
            }
        };
        let is_it =
            |it: &elf::Object| it.contains(address.addr()) && it.soname() == Some(self.soname);
        elf::find_map(|object| is_it(object).then(|| note(object))).is_some()
    }

    fn open_if_loaded(&self) -> Option<*mut c_void> {
        let paths = [self.latest.load(Ordering::Acquire).cast_const(), self.soname.as_ptr()];
        paths.into_iter().find_map(|path| open(path, libc::RTLD_NOLOAD))
    }

    /// From now on the copy that is loaded is the only one.
    pub fn settle(&self) {
        remembered(&self.handle, || self.open_if_loaded());
    }
}

pub struct Symbol {
    pub library: &'static Library,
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

    #[inline]
    fn known(&self) -> Option<*mut c_void> {
        Some(self.address.load(Ordering::Acquire)).filter(|it| !it.is_null())
    }

    /// If the program has loaded the driver, and that has it.
    #[inline]
    pub fn loaded(&self) -> Option<*mut c_void> {
        self.known().or_else(|| self.find_in_library())
    }

    #[cold]
    fn find_in_library(&self) -> Option<*mut c_void> {
        let settled = self.library.handle.load(Ordering::Acquire);
        if settled.is_null() {
            let handle = self.library.open_if_loaded()?;
            let found = self.find(handle);
            // SAFETY: it was opened just above, and the program has it open too.
            system::dlclose().map(|close| unsafe { close(handle) });
            return found;
        }
        let is_missing = self.is_missing.load(Ordering::Relaxed);
        let found = remembered(&self.address, || self.find(Some(settled).filter(|_| !is_missing)?));
        self.is_missing.store(found.is_none(), Ordering::Relaxed);
        found
    }

    /// For a call that must go somewhere. The program may have meant a stub that loads the driver.
    #[inline]
    pub fn needed(&self, settles: bool) -> Option<*mut c_void> {
        self.known().or_else(|| self.find_anywhere(settles))
    }

    #[cold]
    fn find_anywhere(&self, settles: bool) -> Option<*mut c_void> {
        if settles {
            self.library.settle();
        }
        let load = || self.find(open(self.library.soname.as_ptr(), 0)?);
        self.loaded()
            .or_else(|| remembered(&self.address, || self.find(libc::RTLD_NEXT).or_else(load)))
    }

    fn find(&self, handle: *mut c_void) -> Option<*mut c_void> {
        // SAFETY: the handle is the loader's, and the name is a C string.
        quietly(unsafe { system::dlsym()?(handle, self.name.as_ptr()) })
    }
}
