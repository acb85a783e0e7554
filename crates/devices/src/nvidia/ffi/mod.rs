//! The NVML calls that `nvml-wrapper` lacks, or answers wrongly.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::path::Path;

use aliquot_model::DeviceId;
use aliquot_model::hardware::faults::{Fault, InstanceIds};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;

/// Calls an NVML function that writes its answer through the argument marked `=> _`.
macro_rules! ask {
    ($nvml:expr, $function:ident($($before:expr,)* => _ $(, $after:expr)*)) => {
        nvml_sym($nvml.lib().$function.as_ref()).and_then(|function| {
            let mut answer = MaybeUninit::zeroed();
            // SAFETY: the arguments are numbers and this library's own live handles, and
            // `answer` is the plain C type that the function writes, for which zeroes are valid.
            unsafe { nvml_try(function($($before,)* answer.as_mut_ptr() $(, $after)*)).map(|()| answer.assume_init()) }
        })
    };
}

// After the macro, which it uses.
pub mod mig;

fn raw(device: &Device) -> sys::nvmlDevice_t {
    // SAFETY: it is only passed back to the library that gave it out.
    unsafe { device.handle() }
}

/// By the older call, which every driver has.
pub fn total_bytes(card: &Device) -> Result<u64, NvmlError> {
    let handle = raw(card);
    Ok(ask!(card.nvml(), nvmlDeviceGetMemoryInfo(handle, => _))?.total)
}

/// The fabric's cluster UUID and clique, once the card has joined one.
pub fn clique(card: &Device) -> Option<String> {
    let handle = raw(card);
    let fabric = ask!(card.nvml(), nvmlDeviceGetGpuFabricInfo(handle, => _)).ok()?;
    let cluster = uuid::Uuid::from_bytes(fabric.clusterUuid);
    let has_joined =
        u32::from(fabric.state) == sys::NVML_GPU_FABRIC_STATE_COMPLETED && fabric.status == 0;
    (has_joined && !cluster.is_nil()).then(|| format!("{cluster}.{}", fabric.cliqueId))
}

pub fn link_ends_in_switch(card: &Device, link: u32) -> bool {
    let handle = raw(card);
    let kind = ask!(card.nvml(), nvmlDeviceGetNvLinkRemoteDeviceType(handle, link, => _));
    kind.is_ok_and(|kind| kind == sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH)
}

pub fn instance_ids(instance: &Device) -> Result<InstanceIds, NvmlError> {
    let (nvml, handle) = (instance.nvml(), raw(instance));
    Ok(InstanceIds {
        gpu: ask!(nvml, nvmlDeviceGetGpuInstanceId(handle, => _))?,
        compute: ask!(nvml, nvmlDeviceGetComputeInstanceId(handle, => _))?,
    })
}

/// An instance states its profile's id, which differs between products. The index names it.
pub fn profile_index(card: &Device, gpu_instance: u32) -> Result<Option<u32>, NvmlError> {
    let (nvml, handle) = (card.nvml(), raw(card));
    let instance = ask!(nvml, nvmlDeviceGetGpuInstanceById(handle, gpu_instance, => _))?;
    let id = ask!(nvml, nvmlGpuInstanceGetInfo(instance, => _))?.profileId;
    Ok((0..32).find(|&index| {
        ask!(nvml, nvmlDeviceGetGpuInstanceProfileInfo(handle, index, => _))
            .is_ok_and(|it| it.id == id)
    }))
}

/// The driver's own cap on a cgroup's memory, from version 615. `library` is the one that `card` is of.
pub fn cap_cgroup(
    library: &Path,
    card: &Device,
    cgroup: &CStr,
    bytes: u64,
) -> Result<(), NvmlError> {
    /// The setter reads the first three.
    #[repr(C)]
    struct Limits {
        cgroup: *const c_char,
        soft: u64,
        hard: u64,
        used: u64,
    }
    type Call = unsafe extern "C" fn(sys::nvmlDevice_t, *mut Limits) -> sys::nvmlReturn_t;
    // SAFETY: the library is loaded already, the types are those of its header, and the path
    // outlasts the calls.
    let call = |name: &str, hard| unsafe {
        let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: 0, hard, used: 0 };
        let library = libloading::Library::new(library)?;
        nvml_try(library.get::<Call>(name.as_bytes())?(raw(card), &raw mut limits))
            .map(|()| limits.hard)
    };
    call("nvmlDeviceSetMemoryLimits_v1", bytes)?;
    // The driver may round it.
    let is_set = call("nvmlDeviceGetMemoryLimits_v1", u64::MAX)?.abs_diff(bytes) <= 2 << 20;
    is_set.then_some(()).ok_or(NvmlError::NotSupported)
}

/// A queue of the cards' error events. The wrapper's own drops the MIG instance ids.
///
/// It must be used only with the `Nvml` that made it, and is freed when that shuts down.
pub struct Events(sys::nvmlEventSet_t);

// SAFETY: NVML is thread-safe, and the handle is not tied to the thread that made it.
unsafe impl Send for Events {}

impl Events {
    pub fn new(nvml: &Nvml) -> Result<Self, NvmlError> {
        ask!(nvml, nvmlEventSetCreate(=> _)).map(Self)
    }

    pub fn subscribe(&self, card: &Device) -> Result<(), NvmlError> {
        let (nvml, handle) = (card.nvml(), raw(card));
        let wanted =
            u64::from(sys::nvmlEventTypeXidCriticalError | sys::nvmlEventTypeDoubleBitEccError);
        let kinds = wanted & ask!(nvml, nvmlDeviceGetSupportedEventTypes(handle, => _))?;
        let register = nvml_sym(nvml.lib().nvmlDeviceRegisterEvents.as_ref())?;
        // SAFETY: both handles are live, and are this library's.
        nvml_try(unsafe { register(handle, kinds, self.0) })
    }

    /// The next event, without waiting. `cards` names the card, which may no longer answer.
    pub fn next(&self, nvml: &Nvml, cards: &[(usize, DeviceId)]) -> Option<Option<Fault>> {
        let set = self.0;
        let event = ask!(nvml, nvmlEventSetWait_v2(set, => _, 0)).ok()?;
        let card = cards.iter().find(|(key, _)| *key == event.device.addr());
        let instance = |id: u32| Some(id).filter(|id| *id != u32::MAX);
        Some(card.map(|(_, card)| {
            Fault {
                card: card.clone(),
                xid: (event.eventType == u64::from(sys::nvmlEventTypeXidCriticalError))
                    .then_some(event.eventData),
                gpu_instance: instance(event.gpuInstanceId),
                compute_instance: instance(event.computeInstanceId),
            }
        }))
    }

    /// What tells the card's events from the others'.
    pub fn key(card: &Device) -> usize {
        raw(card).addr()
    }
}
