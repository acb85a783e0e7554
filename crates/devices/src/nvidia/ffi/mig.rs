//! NVML's calls that list, create and destroy MIG instances.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;

pub type ProfileInfo = sys::nvmlGpuInstanceProfileInfo_t;
pub type Placement = sys::nvmlGpuInstancePlacement_t;

/// More indexes than any header has profiles, of either kind.
const INDEXES: u32 = 32;

/// `fill` is an NVML call that writes up to `most` entries, and then their count.
fn list<T: Copy>(
    blank: T,
    most: u32,
    fill: impl FnOnce(*mut T, *mut u32) -> sys::nvmlReturn_t,
) -> Result<Vec<T>, NvmlError> {
    // A profile's count of instances is what is promised, and this leaves room to spare.
    let mut count = most.saturating_add(INDEXES);
    let mut all = vec![blank; count as usize];
    nvml_try(fill(all.as_mut_ptr(), &raw mut count))?;
    all.truncate(count as usize);
    Ok(all)
}

/// What each index that the driver knows stands for.
fn by_index<T>(ask: impl Fn(u32) -> Result<T, NvmlError>) -> Result<Vec<(u32, T)>, NvmlError> {
    let known = |index| match ask(index) {
        Err(NvmlError::NotSupported | NvmlError::InvalidArg) => None,
        answer => Some(answer.map(|it| (index, it))),
    };
    (0..INDEXES).filter_map(known).collect()
}

pub fn profiles(card: &Device) -> Result<Vec<(u32, ProfileInfo)>, NvmlError> {
    let handle = super::raw(card);
    by_index(|index| ask!(card.nvml(), nvmlDeviceGetGpuInstanceProfileInfo(handle, index, => _)))
}

/// All that are legal, free or not.
pub fn placements(card: &Device, profile: &ProfileInfo) -> Result<Vec<Placement>, NvmlError> {
    let (nvml, handle, id) = (card.nvml(), super::raw(card), profile.id);
    let count =
        ask!(nvml, nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle, id, null_mut(), => _))?;
    let call = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstancePossiblePlacements_v2.as_ref())?;
    // SAFETY: the handle is live, and the list has room for as many as the driver has just counted.
    list(Placement { start: 0, size: 0 }, count, |all, count| unsafe {
        call(handle, id, all, count)
    })
}

/// The call can succeed and leave the mode pending, which only its second result tells.
pub fn set_mode(card: &Device, is_on: bool) -> Result<(), NvmlError> {
    let (handle, mode) = (super::raw(card), u32::from(is_on));
    nvml_try(ask!(card.nvml(), nvmlDeviceSetMigMode(handle, mode, => _))?)
}

/// A GPU instance. Its handle is live until `destroy`, which takes it.
pub struct GpuInstance<'a> {
    nvml: &'a Nvml,
    handle: sys::nvmlGpuInstance_t,
}

impl<'a> GpuInstance<'a> {
    /// Also those that have no compute instance, and so no device.
    pub fn all(card: &Device<'a>, profile: &ProfileInfo) -> Result<Vec<Self>, NvmlError> {
        let (nvml, handle) = (card.nvml(), super::raw(card));
        let call = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstances.as_ref())?;
        // SAFETY: the handle is live, and the list has room for all that the profile can have.
        let fill = |all, count| unsafe { call(handle, profile.id, all, count) };
        let handles = list(null_mut(), profile.instanceCount, fill)?;
        Ok(handles.into_iter().map(|handle| Self { nvml, handle }).collect())
    }

    pub fn create(
        card: &Device<'a>,
        profile: &ProfileInfo,
        at: Placement,
    ) -> Result<Self, NvmlError> {
        let (nvml, card, id, at) = (card.nvml(), super::raw(card), profile.id, &raw const at);
        let handle = ask!(nvml, nvmlDeviceCreateGpuInstanceWithPlacement(card, id, at, => _))?;
        Ok(Self { nvml, handle })
    }

    pub fn info(&self) -> Result<sys::nvmlGpuInstanceInfo_t, NvmlError> {
        let handle = self.handle;
        ask!(self.nvml, nvmlGpuInstanceGetInfo(handle, => _))
    }

    fn compute_profiles(&self) -> Result<Vec<sys::nvmlComputeInstanceProfileInfo_t>, NvmlError> {
        let (handle, shared) = (self.handle, sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED);
        let all = by_index(
            |index| ask!(self.nvml, nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, index, shared, => _)),
        );
        Ok(all?.into_iter().map(|(_, it)| it).collect())
    }

    fn compute_instances(&self) -> Result<Vec<sys::nvmlComputeInstance_t>, NvmlError> {
        let call = nvml_sym(self.nvml.lib().nvmlGpuInstanceGetComputeInstances.as_ref())?;
        let mut found = Vec::new();
        for profile in self.compute_profiles()? {
            // SAFETY: the handle is live, and the list has room for all that the profile can have.
            let fill = |all, count| unsafe { call(self.handle, profile.id, all, count) };
            found.extend(list(null_mut(), profile.instanceCount, fill)?);
        }
        Ok(found)
    }

    /// Gives it one compute instance that has all of it, unless it has any.
    pub fn complete(&self) -> Result<(), NvmlError> {
        if !self.compute_instances()?.is_empty() {
            return Ok(());
        }
        let profiles = self.compute_profiles()?;
        let largest =
            profiles.iter().rev().max_by_key(|it| (it.sliceCount, it.multiprocessorCount));
        let (handle, id) = (self.handle, largest.ok_or(NvmlError::NotSupported)?.id);
        ask!(self.nvml, nvmlGpuInstanceCreateComputeInstance(handle, id, => _)).map(drop)
    }

    pub fn destroy(self) -> Result<(), NvmlError> {
        let destroy_part = nvml_sym(self.nvml.lib().nvmlComputeInstanceDestroy.as_ref())?;
        let destroy = nvml_sym(self.nvml.lib().nvmlGpuInstanceDestroy.as_ref())?;
        for part in self.compute_instances()? {
            // SAFETY: the driver has just listed it.
            nvml_try(unsafe { destroy_part(part) })?;
        }
        // SAFETY: the handle is live, and is not used again.
        nvml_try(unsafe { destroy(self.handle) })
    }
}
