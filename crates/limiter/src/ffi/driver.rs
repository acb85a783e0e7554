//! The calls that the limiter makes itself. They go past the hooks.
//!
//! A handle that is passed here is one that the program has just used, or one that the limiter
//! forgets before the program can destroy it. `None` also stands for a driver that is too old.

use alloc::ffi::CString;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::{mem, ptr};

use super::symbol::{CUDA, NVML, Symbol};
use super::types::*;

/// Gives the function's code, if the driver has it.
macro_rules! call {
    ($name:ident($($value:expr => $kind:ty),*)) => {{
        type Function = unsafe extern "C" fn($($kind),*) -> Code;
        symbols::$name.loaded().map(|address| {
            // SAFETY: the types are those of the header, and the module says why the handles are good.
            unsafe { mem::transmute::<*mut c_void, Function>(address)($($value),*) }
        })
    }};
}

macro_rules! symbols {
    ($($library:ident $all:ident: $($name:ident)*;)*) => {
        #[expect(non_upper_case_globals, reason = "they are the driver's names")]
        mod symbols {
            use super::*;
            $(
                $(pub static $name: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));)*
                pub static $all: &[&Symbol] = &[$(&$name),*];
            )*
        }
    };
}

/// A command only acts. A question answers through one pointer, which stands between two lists of
/// arguments. The others are called by hand below.
macro_rules! driver {
    (
        commands { $($command:ident = $acts:ident($($argument:ident: $kind:ty),*);)* }
        questions { $($question:ident = $asks:ident($($before:ident: $first:ty),* ; $out:ty ; $($after:ident: $last:ty),*);)* }
        others { $($other:ident)* }
        nvml { $($nvml:ident)* }
    ) => {
        symbols! { CUDA OF_CUDA: $($acts)* $($asks)* $($other)*; NVML OF_NVML: $($nvml)*; }

        $(pub fn $command($($argument: $kind),*) -> Option<Code> {
            call!($acts($($argument => $kind),*))
        })*

        $(#[inline]
        pub fn $question($($before: $first,)* $($after: $last),*) -> Option<$out> {
            let mut answer = <$out>::default();
            let code = call!($asks($($before => $first,)* &raw mut answer => *mut $out $(, $after => $last)*));
            (code == Some(SUCCESS)).then_some(answer)
        })*
    };
}

driver! {
    commands {
        enter = cuCtxSetCurrent(context: Handle);
        destroy_context = cuCtxDestroy_v2(context: Handle);
        release_primary = cuDevicePrimaryCtxRelease_v2(device: Device);
        unload_module = cuModuleUnload(module: Handle);
        destroy_graph = cuGraphExecDestroy(executable: Handle);
        free_async = cuMemFreeAsync(address: Handle, stream: Stream);
        trim_pool = cuMemPoolTrimTo(pool: Handle, kept: u64);
        trim_graphs = cuDeviceGraphMemTrim(device: Device);
        synchronize = cuStreamSynchronize(stream: Stream);
        query_stream = cuStreamQuery(stream: Stream);
        query_event = cuEventQuery(event: Handle);
        record_event = cuEventRecord(event: Handle, stream: Stream);
        destroy_event = cuEventDestroy_v2(event: Handle);
    }
    questions {
        context = cuCtxGetCurrent(; Handle;);
        device = cuCtxGetDevice(; Device;);
        device_count = cuDeviceGetCount(; Device;);
        uuid = cuDeviceGetUuid(; [u8; 16]; device: Device);
        attribute = cuDeviceGetAttribute(; c_uint; attribute: c_uint, device: Device);
        limit = cuCtxGetLimit(; u64; limit: c_uint);
        stream_context = cuStreamGetCtx(stream: Stream; Handle;);
        stream_device = cuStreamGetDevice(stream: Stream; Device;);
        capture_status = cuStreamIsCapturing(stream: Stream; c_uint;);
        current_pool = cuDeviceGetMemPool(; Handle; device: Device);
        default_pool = cuDeviceGetDefaultMemPool(; Handle; device: Device);
        pool_attribute = cuMemPoolGetAttribute(pool: Handle, attribute: c_uint; u64;);
        graph_attribute = cuDeviceGetGraphMemAttribute(device: Device, attribute: c_uint; u64;);
        node_kind = cuGraphNodeGetType(node: Handle; c_uint;);
        allocation_node = cuGraphMemAllocNodeGetParams(node: Handle; AllocationNode;);
        child_graph = cuGraphChildGraphNodeGetGraph(node: Handle; Handle;);
        freed_address = cuGraphMemFreeNodeGetParams(node: Handle; Handle;);
        create_event = cuEventCreate(; Handle; flags: c_uint);
    }
    others { cuMemGetInfo_v2 cuDevicePrimaryCtxGetState cuGraphGetNodes cuThreadExchangeStreamCaptureMode }
    nvml {
        nvmlInit_v2 nvmlDeviceGetHandleByUUID nvmlDeviceGetUUID
        nvmlDeviceGetComputeRunningProcesses_v2 nvmlDeviceGetComputeRunningProcesses_v3
    }
}

/// Call it before any lock of ours is taken. A lookup takes the loader's lock, whose holder may be
/// running a constructor that calls a hook.
pub fn look_up_all() {
    symbols::OF_CUDA.iter().for_each(|symbol| _ = symbol.loaded());
}

/// The card on which work for `stream` runs.
pub fn device_of(stream: Stream) -> Option<Device> {
    (!stream.is_default()).then(|| stream_device(stream)).flatten().or_else(device)
}

/// Runs `work` with `context` as the current one.
pub fn within<T>(context: Handle, work: impl FnOnce() -> T) -> T {
    let other = self::context().filter(|it| *it != context).inspect(|_| _ = enter(context));
    let outcome = work();
    other.map(enter);
    outcome
}

pub fn is_capturing(stream: Stream) -> bool {
    capture_status(stream).is_some_and(|status| status != 0)
}

/// Of the current context's card.
pub fn free_memory() -> Option<u64> {
    let (mut free, mut total) = (0, 0);
    let code =
        beside_captures(|| call!(cuMemGetInfo_v2(&mut free => &mut u64, &mut total => &mut u64)));
    (code == Some(SUCCESS)).then_some(free)
}

pub fn is_primary_active(device: Device) -> Option<bool> {
    let (mut flags, mut active) = (0, 0);
    let code = call!(cuDevicePrimaryCtxGetState(device => Device, &mut flags => &mut c_uint, &mut active => &mut c_int));
    (code == Some(SUCCESS)).then_some(active != 0)
}

pub fn graph_nodes(graph: Handle) -> Vec<Handle> {
    let list = |nodes, count: &mut usize| call!(cuGraphGetNodes(graph => Handle, nodes => *mut Handle, count => &mut usize));
    let mut count = 0;
    list(ptr::null_mut(), &mut count);
    let mut nodes = vec![0; count];
    if count > 0 && list(nodes.as_mut_ptr(), &mut count) == Some(SUCCESS) {
        nodes
    } else {
        Vec::new()
    }
}

/// Keeps the calls of `work` from invalidating a capture that some thread has open.
pub fn beside_captures<T>(work: impl FnOnce() -> T) -> T {
    const RELAXED: c_uint = 2;
    let exchange =
        |mode: &mut c_uint| call!(cuThreadExchangeStreamCaptureMode(mode => &mut c_uint));
    let mut mode = RELAXED;
    let is_relaxed = exchange(&mut mode) == Some(SUCCESS);
    let outcome = work();
    if is_relaxed {
        exchange(&mut mode);
    }
    outcome
}

/// Starts NVML, which counts its users, so the program's own use of it is not disturbed.
/// As with [`look_up_all`], no lock may be held.
pub fn nvml_card(id: &str) -> Option<Handle> {
    let (id, mut card) = (CString::new(id).ok()?, 0);
    symbols::nvmlInit_v2.needed(true)?;
    NVML.settle();
    symbols::OF_NVML.iter().for_each(|symbol| _ = symbol.loaded());
    call!(nvmlInit_v2()).filter(|code| *code == SUCCESS)?;
    let code =
        call!(nvmlDeviceGetHandleByUUID(id.as_ptr() => *const c_char, &mut card => &mut Handle));
    (code == Some(SUCCESS)).then_some(card)
}

pub fn nvml_id(card: Handle, buffer: &mut [u8; 96]) -> Option<&str> {
    let code = call!(nvmlDeviceGetUUID(card => Handle, buffer => &mut [u8; 96], 96 => c_uint));
    CStr::from_bytes_until_nul(buffer).ok().filter(|_| code == Some(SUCCESS))?.to_str().ok()
}

/// The processes that compute on a card.
pub fn nvml_processes(card: Handle) -> Option<Vec<NvmlProcess>> {
    const TOO_SMALL: Code = 7;
    let mut count: c_uint = 32;
    for _ in 0..3 {
        count = count.saturating_mul(2);
        let mut all = vec![NvmlProcess::default(); count as usize];
        let list = all.as_mut_ptr();
        // Drivers 535.43 to 535.86 write larger entries for version 3.
        let code = call!(nvmlDeviceGetComputeRunningProcesses_v2(card => Handle, &mut count => &mut c_uint, list => *mut NvmlProcess))
            .or_else(|| call!(nvmlDeviceGetComputeRunningProcesses_v3(card => Handle, &mut count => &mut c_uint, list => *mut NvmlProcess)))?;
        if code != TOO_SMALL {
            all.truncate(count as usize);
            all.retain(|process| process.bytes != u64::MAX);
            return (code == SUCCESS).then_some(all);
        }
    }
    None
}
