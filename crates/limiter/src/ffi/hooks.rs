//! The table of hooks. A row is exported, and is swapped in for `dlsym` and `cuGetProcAddress`.
//!
//! A lookup goes to the driver first, and its answer is swapped by address. So no caller can get
//! a variant with another signature, and a function with no row is the driver's own.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::mem;

use super::os;
use super::symbol::{CUDA, NVML, Symbol};
use super::types::*;
use crate::compute::{self, kernel};
use crate::memory::{self, allocations, contexts, graphs, pools, reports};
use crate::process;

/// `CUDA_ERROR_NOT_FOUND`, and `NVML_ERROR_FUNCTION_NOT_FOUND`.
const fn no_such_function(name: &str) -> Code {
    if matches!(name.as_bytes(), [b'c', b'u', ..]) { 500 } else { 13 }
}

const fn null_stream(name: &str) -> Stream {
    if matches!(name.as_bytes(), [.., b'p', b't', b's', b'z'] | [.., b'p', b't', b'd', b's']) {
        Stream::PER_THREAD
    } else {
        Stream::LEGACY
    }
}

/// These are how a program tries a copy of the driver, which it may then close.
const fn is_trial(name: &[u8]) -> bool {
    matches!(name, b"cuInit" | b"cuGetProcAddress" | b"cuGetProcAddress_v2")
}

pub struct Hook {
    pub real: Symbol,
    ours: fn() -> *mut c_void,
}

impl Hook {
    pub fn address(&self) -> *mut c_void {
        (self.ours)()
    }

    /// What a program gets whose `dlsym` has found `answer`.
    pub fn in_place_of(&self, answer: *mut c_void) -> *mut c_void {
        let is_in_a_copy = self.real.library.follow(answer);
        match self.real.name.to_bytes() {
            _ if self.real.loaded() == Some(answer) => self.address(),
            b"cuInit" if is_in_a_copy => refuse_second_copy as *mut c_void,
            // All that it finds is of the first copy, which serves as well.
            name if is_in_a_copy && is_trial(name) => self.address(),
            _ => answer,
        }
    }
}

extern "C" fn refuse_second_copy() -> Code {
    os::warn(format_args!(
        "a second copy of libcuda.so.1 may not start, as no cap would hold in it; have the program load only one"
    ));
    NOT_PERMITTED
}

pub fn is_of_driver(name: &CStr) -> bool {
    matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..] | [b'n', b'v', b'm', b'l', ..])
}

pub fn named(name: &CStr) -> Option<&'static Hook> {
    TABLE.iter().copied().take_while(|_| is_of_driver(name)).find(|hook| hook.real.name == name)
}

/// Each variant of a function has the name that is asked for, and a suffix.
fn swap(name: *const c_char, answer: Ptr<*mut c_void>, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some(found) = answer.get().filter(|address| code == SUCCESS && !address.is_null()) {
        // SAFETY: the driver has just read it as a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let mut variants = TABLE.iter().filter(|hook| hook.real.name.to_bytes().starts_with(name));
        variants
            .find(|hook| hook.real.loaded() == Some(found))
            .inspect(|it| answer.set(it.address()));
    }
    code
}

/// The driver does nothing before this, so it is where a process with no limits is stopped.
fn start(call: Call<impl Fn() -> Code>) -> Code {
    let code = if process::may_use_gpus() { call.run() } else { NOT_PERMITTED };
    if code == SUCCESS {
        CUDA.settle();
    }
    code
}

macro_rules! hook {
    ($library:ident $name:ident ($($argument:ident: $kind:ty),* $(,)?) $call:ident $body:expr) => {
        mod $name {
            use super::*;
            pub static HOOK: Hook = Hook {
                real: Symbol::new(&$library, concat!(stringify!($name), "\0")),
                ours: || $name as *mut c_void,
            };
        }

        #[cfg_attr(preloaded, unsafe(no_mangle))]
        unsafe extern "C" fn $name($($argument: $kind),*) -> Code {
            type Real = unsafe extern "C" fn($($kind),*) -> Code;
            let settles = const { !is_trial(stringify!($name).as_bytes()) };
            let Some(real) = $name::HOOK.real.needed(settles) else { return no_such_function(stringify!($name)) };
            // SAFETY: the driver's function of this name has this signature, and gets the
            // program's own arguments.
            let function = || unsafe { mem::transmute::<*mut c_void, Real>(real)($($argument),*) };
            let $call = Call { function, null_stream: null_stream(stringify!($name)) };
            $body
        }
    };
}

macro_rules! hooks {
    ($call:ident; $($library:ident { $([$($name:ident)+] $arguments:tt => $body:expr;)* })*) => {
        $($($(hook!($library $name $arguments $call $body);)+)*)*
        static TABLE: &[&Hook] = &[$($($(&$name::HOOK,)+)*)*];
    };
}

/// A pointer that the limiter only passes on.
type Any = *mut c_void;

hooks! {
    call;
    CUDA {
        [cuGetProcAddress] (name: *const c_char, out: Ptr<Any>, version: c_int, flags: u64) => swap(name, out, call);
        [cuGetProcAddress_v2] (name: *const c_char, out: Ptr<Any>, version: c_int, flags: u64, status: Any) => swap(name, out, call);
        [cuInit] (flags: c_uint) => start(call);

        [cuMemGetInfo_v2] (free: Ptr<u64>, total: Ptr<u64>) => reports::free_and_total(free, total, call);
        [cuDeviceTotalMem_v2] (total: Ptr<u64>, device: Device) => reports::total(total, device, call);

        [cuMemAlloc_v2] (out: Ptr<Handle>, bytes: u64) => allocations::plain(out, bytes, call);
        [cuMemAllocManaged] (out: Ptr<Handle>, bytes: u64, flags: c_uint) => allocations::managed(out, bytes, call);
        [cuMemAllocPitch_v2] (out: Ptr<Handle>, pitch: Ptr<u64>, width: u64, height: u64, element: c_uint)
            => allocations::pitched(out, pitch, width, height, call);
        [cuMemFree_v2] (address: Handle) => allocations::free(address, call);
        [cuArrayCreate_v2] (out: Ptr<Handle>, shape: Ptr<Array2d>) => allocations::array(out, shape.get().map(Array::from), 1, call);
        [cuArray3DCreate_v2] (out: Ptr<Handle>, shape: Ptr<Array>) => allocations::array(out, shape.get(), 1, call);
        [cuMipmappedArrayCreate] (out: Ptr<Handle>, shape: Ptr<Array>, levels: c_uint) => allocations::array(out, shape.get(), levels, call);
        [cuArrayDestroy cuMipmappedArrayDestroy] (array: Handle) => allocations::destroy_array(array, call);

        [cuMemCreate] (out: Ptr<Handle>, bytes: u64, placing: Ptr<Placing>, flags: u64) => allocations::physical(out, bytes, placing, call);
        [cuMemRetainAllocationHandle] (out: Ptr<Handle>, address: Handle) => allocations::retain(out, call);
        [cuMemRelease] (handle: Handle) => allocations::release(handle, call);
        [cuMemMap] (address: Handle, bytes: u64, offset: u64, handle: Handle, flags: u64) => allocations::map(address, handle, call);
        [cuMemUnmap] (address: Handle, bytes: u64) => allocations::unmap(address, bytes, call);

        [cuMemAllocAsync cuMemAllocAsync_ptsz] (out: Ptr<Handle>, bytes: u64, stream: Stream)
            => pools::allocate(out, bytes, None, stream, call);
        [cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz] (out: Ptr<Handle>, bytes: u64, pool: Handle, stream: Stream)
            => pools::allocate(out, bytes, Some(pool), stream, call);
        [cuMemFreeAsync cuMemFreeAsync_ptsz] (address: Handle, stream: Stream) => allocations::free(address, call);
        [cuMemPoolCreate] (out: Ptr<Handle>, placing: Ptr<Placing>) => pools::create(out, placing, call);
        [cuMemGetDefaultMemPool cuMemGetMemPool] (out: Ptr<Handle>, location: Ptr<Location>, kind: c_uint)
            => pools::learn(out, kind, location.get().unwrap_or_default(), call);
        [cuMemPoolDestroy] (pool: Handle) => pools::destroy(pool, call);
        [cuMemPoolTrimTo] (pool: Handle, kept: u64) => pools::may_shrink(call);
        [cuDeviceGraphMemTrim] (device: Device) => pools::may_shrink(call);
        [cuStreamSynchronize cuStreamSynchronize_ptsz cuEventSynchronize cuCtxSynchronize_v2] (what: Handle) => memory::synchronise(call);
        [cuCtxSynchronize] () => memory::synchronise(call);

        [cuGraphInstantiate cuGraphInstantiate_v2] (out: Ptr<Handle>, graph: Handle, node: Any, log: Any, room: u64)
            => graphs::instantiate(out, graph, call);
        [cuGraphInstantiateWithFlags cuGraphInstantiateWithParams cuGraphInstantiateWithParams_ptsz] (out: Ptr<Handle>, graph: Handle, how: u64)
            => graphs::instantiate(out, graph, call);
        [cuGraphExecDestroy] (executable: Handle) => graphs::destroy(executable, call);
        [cuGraphUpload cuGraphUpload_ptsz] (executable: Handle, stream: Stream) => graphs::start(executable, &|| call.run());
        [cuGraphLaunch cuGraphLaunch_ptsz] (executable: Handle, stream: Stream)
            => compute::launch(call.meaning(stream), executable, || graphs::start(executable, &|| call.run()));

        [cuDevicePrimaryCtxRetain] (out: Ptr<Handle>, device: Device) => contexts::retain_primary(out, device, call);
        [cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2] (device: Device)
            => compute::end_contexts(Some(device), || contexts::release_primary(device, call));
        [cuCtxCreate_v2] (out: Ptr<Handle>, flags: c_uint, device: Device) => contexts::create(out, device, call);
        [cuCtxCreate_v3] (out: Ptr<Handle>, affinity: Any, count: c_int, flags: c_uint, device: Device) => contexts::create(out, device, call);
        [cuCtxCreate_v4] (out: Ptr<Handle>, how: Any, flags: c_uint, device: Device) => contexts::create(out, device, call);
        [cuCtxDestroy cuCtxDestroy_v2] (context: Handle) => compute::end_contexts(None, || contexts::destroy(context, call));
        [cuCtxDetach cuGreenCtxDestroy] (context: Handle) => compute::end_contexts(None, || call.run());
        [cuCtxSetLimit] (limit: c_uint, value: u64) => contexts::set_limit(limit, value, call);
        [cuModuleLoad cuModuleLoadData cuModuleLoadFatBinary] (out: Ptr<Handle>, image: Any) => contexts::load_module(out, call);
        [cuModuleLoadDataEx] (out: Ptr<Handle>, image: Any, count: c_uint, options: Any, values: Any) => contexts::load_module(out, call);
        [cuModuleUnload] (module: Handle) => contexts::unload_module(call);

        [cuLaunchKernel cuLaunchKernel_ptsz]
            (function: Handle, a: c_uint, b: c_uint, c: c_uint, x: c_uint, y: c_uint, z: c_uint, shared: c_uint, stream: Stream, arguments: Any, extra: Any)
            => compute::launch(call.meaning(stream), kernel(function, &[a, b, c]), || call.run());
        [cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz]
            (function: Handle, a: c_uint, b: c_uint, c: c_uint, x: c_uint, y: c_uint, z: c_uint, shared: c_uint, stream: Stream, arguments: Any)
            => compute::launch(call.meaning(stream), kernel(function, &[a, b, c]), || call.run());
        [cuLaunchKernelEx cuLaunchKernelEx_ptsz] (config: Ptr<LaunchConfig>, function: Handle, arguments: Any, extra: Any)
            => config.get().map_or_else(|| call.run(), |it| compute::launch(call.meaning(it.stream), kernel(function, &it.shape), || call.run()));
        [cuLaunch] (function: Handle) => compute::launch(Stream::LEGACY, function, || call.run());
        [cuLaunchGrid] (function: Handle, a: c_uint, b: c_uint) => compute::launch(Stream::LEGACY, kernel(function, &[a, b]), || call.run());
        [cuLaunchGridAsync] (function: Handle, a: c_uint, b: c_uint, stream: Stream)
            => compute::launch(call.meaning(stream), kernel(function, &[a, b]), || call.run());
        [cuLaunchCooperativeKernelMultiDevice] (all: Ptr<Launch>, count: c_uint, flags: c_uint)
            => compute::launch_on_several((0..count as usize).filter_map(|at| all.nth(at)), || call.run());

        [cuStreamWaitEvent cuStreamWaitEvent_ptsz] (stream: Stream, event: Handle, flags: c_uint) => compute::pause(call.meaning(stream), || call.run());
        [cuStreamWaitValue32 cuStreamWaitValue32_ptsz cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz]
            (stream: Stream, address: Handle, value: u32, flags: c_uint) => compute::pause(call.meaning(stream), || call.run());
        [cuStreamWaitValue64 cuStreamWaitValue64_ptsz cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz]
            (stream: Stream, address: Handle, value: u64, flags: c_uint) => compute::pause(call.meaning(stream), || call.run());
        [cuStreamBatchMemOp cuStreamBatchMemOp_ptsz cuStreamBatchMemOp_v2 cuStreamBatchMemOp_v2_ptsz]
            (stream: Stream, count: c_uint, operations: Any, flags: c_uint) => compute::pause(call.meaning(stream), || call.run());
        [cuWaitExternalSemaphoresAsync cuWaitExternalSemaphoresAsync_ptsz] (semaphores: Any, values: Any, count: c_uint, stream: Stream)
            => compute::pause(call.meaning(stream), || call.run());
        [cuLaunchHostFunc cuLaunchHostFunc_ptsz] (stream: Stream, function: Any, data: Any) => compute::pause(call.meaning(stream), || call.run());
        [cuStreamAddCallback cuStreamAddCallback_ptsz cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz]
            (stream: Stream, function: Any, data: Any, flags: c_uint) => compute::pause(call.meaning(stream), || call.run());
        [cuMemcpy cuMemcpy_ptds cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds]
            (to: Handle, from: Handle, bytes: u64) => compute::pause(call.meaning(Stream::NONE), || call.run());
        [cuMemcpyAsync cuMemcpyAsync_ptsz cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz]
            (to: Handle, from: Handle, bytes: u64, stream: Stream) => compute::pause(call.meaning(stream), || call.run());
        [cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz] (copy: Any, stream: Stream)
            => compute::pause(call.meaning(stream), || call.run());
        [cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz] (to: Handle, there: Handle, from: Handle, here: Handle, bytes: u64, stream: Stream)
            => compute::pause(call.meaning(stream), || call.run());

        [cuStreamDestroy cuStreamDestroy_v2] (stream: Stream) => compute::end_stream(stream, || call.run());
        [cuStreamBeginCapture cuStreamBeginCapture_ptsz] (stream: Stream) => compute::begin_capture(call.meaning(stream), || call.run());
        [cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz] (stream: Stream, mode: c_uint)
            => compute::begin_capture(call.meaning(stream), || call.run());
        [cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz] (stream: Stream, graph: Handle, after: Any, edges: Any, count: u64, mode: c_uint)
            => compute::begin_capture(call.meaning(stream), || call.run());
        [cuStreamBeginRecaptureToGraph cuStreamBeginRecaptureToGraph_ptsz] (stream: Stream, mode: c_uint, graph: Handle, callback: Any, data: Any)
            => compute::begin_capture(call.meaning(stream), || call.run());
        [cuStreamEndCapture cuStreamEndCapture_ptsz] (stream: Stream, graph: Any) => compute::end_capture(call.meaning(stream), || call.run());
    }
    NVML {
        [nvmlDeviceGetMemoryInfo] (card: Handle, out: Ptr<NvmlMemory>) => reports::nvml(card, out, call);
        [nvmlDeviceGetMemoryInfo_v2] (card: Handle, out: Ptr<NvmlMemory2>) => reports::nvml_2(card, out, call);
    }
}
