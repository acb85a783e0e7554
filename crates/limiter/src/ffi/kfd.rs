//! The boundary with AMD's driver, KFD. ROCm reaches it by `ioctl`, and reads its topology by
//! `fopen`. Layouts and numbers are those of `kfd_ioctl.h`.

use core::ffi::{c_int, c_void};

use super::os::Errno;
use super::system;
use super::types::Ptr;

pub type Outcome = Result<(), Errno>;

pub const WRITES: u32 = 1 << 30;
pub const BOTH: u32 = 3 << 30;
/// The sizes of some requests have grown, so a request is known by the rest of its number.
pub const SIZE: u32 = 0x3fff << 16;

pub const fn request(direction: u32, number: u32) -> u32 {
    direction | (b'K' as u32) << 8 | number
}

pub const CREATE_QUEUE: u32 = request(BOTH, 0x02);
pub const ALLOCATE: u32 = request(BOTH, 0x16);
pub const FREE: u32 = request(WRITES, 0x17);
pub const SET_CU_MASK: u32 = request(WRITES, 0x1a);
pub const SVM: u32 = request(BOTH, 0x20);
pub const SET_XNACK_MODE: u32 = request(BOTH, 0x21);
pub const AVAILABLE_MEMORY: u32 = request(BOTH, 0x23);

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
    pub count: u32,
}

/// Its kind, and its value.
pub type Attribute = [u32; 2];

/// A descriptor on which the program has made a request of KFD.
#[derive(Clone, Copy)]
pub struct Kfd(pub(super) c_int);

impl Kfd {
    /// # Safety
    ///
    /// `argument` is what the request takes.
    pub(super) unsafe fn ask(self, request: u64, argument: *mut c_void) -> Outcome {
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
