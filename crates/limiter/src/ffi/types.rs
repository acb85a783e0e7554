//! The driver's types, as far as the limiter reads them. Layouts are those of `cuda.h` and `nvml.h`.

use core::ffi::{c_int, c_uint};

/// A `CUresult` or an `nvmlReturn_t`.
pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_READY: Code = 600;
pub const NOT_PERMITTED: Code = 800;

/// A card's ordinal in this process, which says nothing of which card it is.
pub type Device = c_int;

/// A device pointer, or any of the driver's opaque handles.
pub type Handle = u64;

/// A pointer from the program. Only the program can make one, by calling a hook, and it vouches
/// for it as it does to the driver. Null is the driver's to refuse.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ptr<T>(pub(super) *mut T);

impl<T: Copy> Ptr<T> {
    /// For an array that has that many before it.
    pub fn nth(self, at: usize) -> Option<T> {
        Self(if self.0.is_null() { self.0 } else { self.0.wrapping_add(at) }).get()
    }

    pub fn get(self) -> Option<T> {
        // SAFETY: see the type.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: see the type.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stream(pub Handle);

impl Stream {
    /// A hook has turned the null stream into one of the next two.
    pub const NONE: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// Whether the handle means another stream in each context.
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// The driver's own function, with the program's arguments.
pub struct Call<F> {
    pub(super) function: F,
    /// What this variant of the function means by the null stream.
    pub(super) null_stream: Stream,
}

impl<F: Fn() -> Code> Call<F> {
    pub fn run(&self) -> Code {
        (self.function)()
    }

    pub fn meaning(&self, stream: Stream) -> Stream {
        if stream.0 == 0 { self.null_stream } else { stream }
    }
}

/// How both `CUmemAllocationProp` and `CUmemPoolProps` begin.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Placing {
    pub kind: c_uint,
    handle_kinds: c_uint,
    pub location: Location,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    kind: c_uint,
    id: Device,
}

impl Location {
    /// `None` for host memory.
    pub fn device(self) -> Option<Device> {
        const CARD: c_uint = 1;
        /// Its id is two bytes: the card, and the part.
        const PART_OF_A_CARD: c_uint = 6;
        match self.kind {
            CARD => Some(self.id),
            PART_OF_A_CARD => Some(self.id & 0xff),
            _ => None,
        }
    }
}

impl Placing {
    pub fn device(self) -> Option<Device> {
        self.location.device()
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array2d {
    width: u64,
    height: u64,
    format: c_uint,
    channels: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array {
    pub extent: [u64; 3],
    pub format: c_uint,
    pub channels: c_uint,
    pub flags: c_uint,
}

impl From<Array2d> for Array {
    fn from(Array2d { width, height, format, channels }: Array2d) -> Self {
        Self { extent: [width, height, 0], format, channels, flags: 0 }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AllocationNode {
    pub placing: Placing,
    rest_of_pool: [u64; 9],
    access: [u64; 2],
    pub bytes: u64,
    pub address: Handle,
}

/// How `CUlaunchConfig` begins.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchConfig {
    pub shape: [c_uint; 7],
    pub stream: Stream,
}

/// `CUDA_LAUNCH_PARAMS`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Launch {
    pub function: Handle,
    pub config: LaunchConfig,
    arguments: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct NvmlMemory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct NvmlMemory2 {
    pub version: c_uint,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct NvmlProcess {
    pub pid: c_uint,
    /// `u64::MAX` if the driver cannot tell.
    pub bytes: u64,
    pub instance: [c_uint; 2],
}

const _: () = assert!(size_of::<AllocationNode>() == 120 && size_of::<Array>() == 40);
