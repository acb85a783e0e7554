//! The boundary with AMD's driver, KFD. ROCm reaches it by `ioctl`, and reads its topology by
//! `fopen`. Layouts and numbers are those of `kfd_ioctl.h`.

use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr;

use super::libc;
use super::os::Errno;
use super::system::{self, Fopen};
use super::types::Ptr;
use crate::{amd, process};

pub type Outcome = Result<(), Errno>;

const WRITES: u32 = 1 << 30;
const BOTH: u32 = 3 << 30;
/// The sizes of some requests have grown, so a request is known by the rest of its number.
const SIZE: u32 = 0x3fff << 16;

const fn request(direction: u32, number: u32) -> u32 {
    direction | (b'K' as u32) << 8 | number
}

const CREATE_QUEUE: u32 = request(BOTH, 0x02);
const ALLOCATE: u32 = request(BOTH, 0x16);
const FREE: u32 = request(WRITES, 0x17);
const SET_CU_MASK: u32 = request(WRITES, 0x1a);
const SVM: u32 = request(BOTH, 0x20);
const SET_XNACK_MODE: u32 = request(BOTH, 0x21);
const AVAILABLE_MEMORY: u32 = request(BOTH, 0x23);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Allocation {
    address: u64,
    pub bytes: u64,
    pub handle: u64,
    offset: u64,
    pub gpu: u32,
    pub flags: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Available {
    pub bytes: u64,
    pub gpu: u32,
    padding: u32,
}

/// How `kfd_ioctl_create_queue_args` begins.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Queue {
    addresses: [u64; 4],
    ring_size: u32,
    pub gpu: u32,
    pub kind: u32,
    percentage_and_priority: [u32; 2],
    pub id: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mask {
    pub queue: u32,
    bits: u32,
    words: Ptr<u32>,
}

impl Mask {
    pub fn word(self, at: usize) -> u32 {
        (at < self.bits as usize / 32).then(|| self.words.nth(at)).flatten().unwrap_or(0)
    }
}

/// A request about shared virtual memory. Its attributes follow it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Svm {
    pub start: u64,
    pub bytes: u64,
    pub operation: u32,
    count: u32,
}

/// Its kind, and its value.
pub type Attribute = [u32; 2];

/// A descriptor on which the program has made a request of KFD.
#[derive(Clone, Copy)]
pub struct Kfd(c_int);

impl Kfd {
    /// # Safety
    ///
    /// `argument` is what the request takes.
    unsafe fn ask(self, request: u64, argument: *mut c_void) -> Outcome {
        let ioctl = system::next_ioctl().ok_or(Errno::NOT_PERMITTED)?;
        // SAFETY: the caller vouches for it.
        if unsafe { ioctl(self.0, request, argument) } < 0 { Err(Errno::last()) } else { Ok(()) }
    }

    pub fn set_mask(self, queue: u32, words: &[u32]) -> Outcome {
        let bits = u32::try_from(words.len().saturating_mul(32)).unwrap_or(0);
        let mut mask = Mask { queue, bits, words: Ptr(words.as_ptr().cast_mut()) };
        // SAFETY: the layout is the request's, and the driver only reads the words.
        unsafe { self.ask((SET_CU_MASK | 16 << 16).into(), (&raw mut mask).cast()) }
    }

    pub fn get_attributes(
        self,
        start: u64,
        bytes: u64,
        wanted: [Attribute; 2],
    ) -> Result<[Attribute; 2], Errno> {
        #[repr(C)]
        struct Question(Svm, [Attribute; 2]);
        let mut question = Question(Svm { start, bytes, operation: 1, count: 2 }, wanted);
        // SAFETY: the layout is the request's, whose size takes in the attributes.
        unsafe { self.ask((SVM | 40 << 16).into(), (&raw mut question).cast()) }
            .map(|()| question.1)
    }
}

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
