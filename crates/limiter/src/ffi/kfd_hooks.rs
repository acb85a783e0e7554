//! The hooks on the calls by which ROCm reaches AMD's driver.

use super::kfd::{
    ALLOCATE, AVAILABLE_MEMORY, Attribute, CREATE_QUEUE, FREE, Kfd, SET_CU_MASK, SET_XNACK_MODE,
    SIZE, SVM, Svm,
};
use super::libc;
use super::os::Errno;
use super::system::{self, Fopen};
use super::types::Ptr;
use crate::{amd, process};
use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr;

/// On both architectures a variadic argument is passed like a named one.
#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn ioctl(descriptor: c_int, request: u64, argument: *mut c_void) -> c_int {
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads only these bits")]
    let kind = request as u32 & !SIZE;
    if ![CREATE_QUEUE, ALLOCATE, FREE, SET_CU_MASK, SVM, SET_XNACK_MODE, AVAILABLE_MEMORY]
        .contains(&kind)
    {
        // SAFETY: the arguments are the program's.
        return system::next_ioctl()
            .map_or(-1, |next| unsafe { next(descriptor, request, argument) });
    }
    let kfd = Kfd(descriptor);
    // SAFETY: the arguments are the program's.
    let call = || unsafe { kfd.ask(request, argument) };
    let outcome = match process::may_use_gpus().then(process::current).flatten() {
        None => Err(Errno::NOT_PERMITTED),
        Some(process) => match kind {
            CREATE_QUEUE => amd::units::create_queue(process, kfd, Ptr(argument.cast()), call),
            SET_CU_MASK => amd::units::set_mask(process, kfd, Ptr(argument.cast()), call),
            ALLOCATE => amd::memory::allocate(process, Ptr(argument.cast()), call),
            FREE => amd::memory::free(process, Ptr(argument.cast()), call),
            AVAILABLE_MEMORY => amd::memory::available(process, Ptr(argument.cast()), call),
            SET_XNACK_MODE => amd::managed::keep_xnack_off(process, Ptr(argument.cast()), call),
            _ => Ptr(argument.cast::<Svm>()).get().map_or_else(call, |svm| {
                let attributes = Ptr(argument.cast::<Svm>().wrapping_add(1).cast::<Attribute>());
                let attributes: Vec<_> =
                    (0..svm.count as usize).filter_map(|at| attributes.nth(at)).collect();
                amd::managed::set_attributes(process, kfd, svm, &attributes, call)
            }),
        },
    };
    outcome.map_err(Errno::set).map_or(-1, |()| 0)
}

#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's.
    system::next_fopen().map_or(ptr::null_mut(), |next| unsafe { open(next, path, mode) })
}

#[cfg_attr(preloaded, unsafe(no_mangle))]
unsafe extern "C" fn fopen64(path: *const c_char, mode: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's.
    system::next_fopen64().map_or(ptr::null_mut(), |next| unsafe { open(next, path, mode) })
}

/// # Safety
///
/// The arguments are those of an `fopen`.
unsafe fn open(next: Fopen, path: *const c_char, mode: *const c_char) -> *mut c_void {
    let read = |path: &str| {
        let (path, mut page) = (CString::new(path).ok()?, alloc::vec![0; 4096]);
        // SAFETY: both are C strings, the buffer is as long as it is said to be, and the file is ours.
        unsafe {
            let file = Some(next(path.as_ptr(), c"r".as_ptr())).filter(|it| !it.is_null())?;
            let length = libc::fread(page.as_mut_ptr(), 1, page.len(), file);
            libc::fclose(file);
            page.truncate(length);
        }
        String::from_utf8(page).ok()
    };
    // SAFETY: the path is a C string unless it is null. The buffer is never freed, so it outlasts the file.
    unsafe {
        let name = (!path.is_null()).then(|| CStr::from_ptr(path).to_str().ok()).flatten();
        match name.and_then(|name| amd::memory::bank_as_share(name, read)) {
            Some(text) => {
                let text = text.into_bytes().leak();
                libc::fmemopen(text.as_mut_ptr(), text.len(), c"r".as_ptr())
            }
            None => next(path, mode),
        }
    }
}
