//! Reads how a card can be cut and how it is, and changes that.

use aliquot_model::hardware::mig::MigState;
use aliquot_model::{Compute, DeviceId, Mib, MigProfile, Place, Profile, Slicing};
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::description::Card;
use super::driver::Driver;
use super::ffi::mig::{self, GpuInstance, Placement, ProfileInfo};
use super::ffi::total_bytes;
use crate::backend::MigChange;

/// Hopper's, from which on the mode changes with no reset.
const FIRST_WITHOUT_RESET: i32 = 9;

fn named_profiles(card: &Device) -> Result<Vec<(Option<Profile>, ProfileInfo)>, NvmlError> {
    let bytes = total_bytes(card)?;
    let name = |(index, it): (u32, ProfileInfo)| {
        (Profile::mig(index, it.sliceCount, Mib(it.memorySizeMB), bytes), it)
    };
    Ok(mig::profiles(card)?.into_iter().map(name).collect())
}

fn place(profile: Option<Profile>, Placement { start, size }: Placement) -> Place {
    let [start, slices] = [start, size].map(|it| it.try_into().unwrap_or(u8::MAX));
    Place { start, slices, profile: profile.unwrap_or_else(Profile::unknown) }
}

impl Driver {
    pub fn mig_state(&self, card: &Card) -> Result<MigState, NvmlError> {
        let (handle, is_on) = (self.nvml.device_by_index(card.index.0)?, card.instances.is_some());
        let (mut profiles, mut instances) = (Vec::new(), Vec::new());
        for (name, info) in named_profiles(&handle)? {
            for instance in if is_on { GpuInstance::all(&handle, &info)? } else { Vec::new() } {
                let found = instance.info()?;
                let device = card.instances.iter().flatten().find(|it| it.ids.gpu == found.id);
                instances.push((place(name, found.placement), device.map(|it| it.id.clone())));
            }
            let places: Vec<_> =
                mig::placements(&handle, &info)?.into_iter().map(|it| place(name, it)).collect();
            let Some((name, first)) = name.zip(places.first()) else { continue };
            let profile = MigProfile {
                name,
                memory: Mib(info.memorySizeMB),
                compute: Compute::NONE,
                slices: first.slices,
                starts: places.iter().map(|it| it.start).collect(),
                limit: info.instanceCount.try_into().unwrap_or(u8::MAX),
            };
            profiles.push((profile, info.sliceCount));
        }
        instances.sort_unstable();
        let needs_reset =
            card.compute_capability.is_none_or(|(major, _)| major < FIRST_WITHOUT_RESET);
        Ok(MigState { is_on, needs_reset, slicing: Slicing::new(profiles), instances })
    }

    pub fn change_mig(&self, card: &DeviceId, change: MigChange) -> Result<(), NvmlError> {
        let card = self.nvml.device_by_uuid(&*card.0)?;
        let wanted = match change {
            // A mode that is left pending would come about at the next reset, under whoever has the card.
            MigChange::Mode(is_on) => {
                return mig::set_mode(&card, is_on)
                    .inspect_err(|_| drop(mig::set_mode(&card, !is_on)));
            }
            MigChange::Cut(it) | MigChange::Complete(it) | MigChange::Destroy(it) => it,
        };
        let mut profiles = named_profiles(&card)?.into_iter();
        let (name, profile) = profiles
            .find(|(name, _)| *name == Some(wanted.profile))
            .ok_or(NvmlError::NotSupported)?;
        let existing = || {
            for instance in GpuInstance::all(&card, &profile)? {
                if place(name, instance.info()?.placement) == wanted {
                    return Ok(instance);
                }
            }
            Err(NvmlError::NotFound)
        };
        match change {
            MigChange::Complete(_) => existing()?.complete(),
            MigChange::Destroy(_) => existing()?.destroy(),
            _ => {
                let at = Placement { start: wanted.start.into(), size: wanted.slices.into() };
                GpuInstance::create(&card, &profile, at).map(drop)
            }
        }
    }
}
