//! NVML's calls that cut a card. They refuse what the real ones are documented to.

use std::ffi::c_uint;

use crate::mig_state;
use crate::nvml::{
    Code, Handle, INVALID_ARGUMENT, NOT_SUPPORTED, POSITIONS, SUCCESS, processes, put, put_list,
};

const IN_USE: Code = 19;
const RESET_REQUIRED: Code = 16;
const INSUFFICIENT_RESOURCES: Code = 23;

const GPU_INSTANCE_PROFILES: c_uint = 0x12;
const COMPUTE_INSTANCE_PROFILES: c_uint = 9;
/// The compute slices of the first compute instance profiles, whose ids are their indexes.
const COMPUTE_SLICES: [c_uint; 5] = [1, 2, 3, 4, 7];

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    start: c_uint,
    size: c_uint,
}

/// Its id, whether it has P2P, its compute slices, its limit, six counts of engines, and its MiB.
#[repr(C)]
pub struct GpuProfileInfo([c_uint; 10], u64);

/// Its id, its compute slices, its limit, and six counts of engines.
#[repr(C)]
pub struct ComputeProfileInfo([c_uint; 9]);

struct Profile {
    index: c_uint,
    id: c_uint,
    compute_slices: c_uint,
    limit: c_uint,
    memory: c_uint,
    placements: Vec<Placement>,
}

fn profiles(card: Handle) -> impl Iterator<Item = Profile> {
    (0..).map_while(move |at| {
        let field = |name: &str| card.fact::<c_uint>(&format!("mig_profiles/{at}/{name}")).ok();
        let size = field("slices")?;
        let starts = (0..).map_while(|start| field(&format!("starts/{start}")));
        Some(Profile {
            index: field("index")?,
            id: field("id")?,
            compute_slices: field("compute_slices")?,
            limit: field("limit")?,
            memory: field("memory_mib")?,
            placements: starts.map(|start| Placement { start, size }).collect(),
        })
    })
}

fn profile(card: Handle, id: c_uint) -> Result<Profile, Code> {
    profiles(card).find(|it| it.id == id).ok_or(INVALID_ARGUMENT)
}

fn is_on(card: Handle) -> Result<bool, Code> {
    Ok(card.fact::<String>("mig_mode")? == "enabled")
}

fn require_on(card: Handle) -> Result<(), Code> {
    is_on(card)?.then_some(()).ok_or(NOT_SUPPORTED)
}

fn needs_reset(card: Handle) -> bool {
    card.fact("compute_capability/0").is_ok_and(|major: c_uint| major < 9)
}

fn placement(instance: Handle) -> Result<Placement, Code> {
    Ok(Placement { start: instance.fact("start")?, size: instance.fact("slices")? })
}

/// A handle is invalid once its instance is destroyed.
fn live(instance: Handle, id: &str) -> Result<Handle, Code> {
    mig_state::reload();
    instance.fact::<c_uint>(id).map(|_| instance).map_err(|_| INVALID_ARGUMENT)
}

fn set(all: &mut mig_state::Facts, instance: Handle, facts: &[(&str, c_uint)]) {
    all.extend(facts.iter().map(|(name, value)| (instance.path(name), value.to_string())));
}

fn gpu_profile_info(card: Handle, index: c_uint) -> Result<GpuProfileInfo, Code> {
    if index >= GPU_INSTANCE_PROFILES {
        return Err(INVALID_ARGUMENT);
    } else if needs_reset(card) {
        require_on(card)?;
    }
    let Some(it) = profiles(card).find(|it| it.index == index) else {
        // A machine with only instances has no more of their profiles than the ids.
        let id = card.instance_with(&[("gi_profile", index)])?.fact("gi_profile_id")?;
        return Ok(GpuProfileInfo([id, 0, 0, 0, 0, 0, 0, 0, 0, 0], 0));
    };
    let (slices, memory) = (it.compute_slices, it.memory.into());
    Ok(GpuProfileInfo([it.id, 0, slices, it.limit, 14 * slices, slices, 0, 0, 0, 0], memory))
}

fn compute_profile_info(parent: Handle, index: c_uint) -> Result<ComputeProfileInfo, Code> {
    let all: c_uint = parent.fact("gi_slices").map_err(|_| INVALID_ARGUMENT)?;
    match COMPUTE_SLICES.get(index as usize).filter(|it| **it <= all) {
        Some(own) => Ok(ComputeProfileInfo([index, *own, all / own, 14 * own, all, 0, 0, 0, 0])),
        None => {
            Err(if index < COMPUTE_INSTANCE_PROFILES { NOT_SUPPORTED } else { INVALID_ARGUMENT })
        }
    }
}

/// The second result says whether the mode has come about.
fn set_mode(card: Handle, mode: c_uint) -> Result<Code, Code> {
    mig_state::reload();
    if mode > 1 {
        return Err(INVALID_ARGUMENT);
    } else if is_on(card)? == (mode == 1) {
        return Ok(SUCCESS);
    } else if processes(card).next().is_some() || card.gpu_instances().next().is_some() {
        return Ok(IN_USE);
    } else if needs_reset(card) {
        // The caller's own handle is enough to block the reset.
        return Ok(RESET_REQUIRED);
    }
    let mode = if mode == 1 { "enabled" } else { "disabled" };
    mig_state::change(|all| drop(all.insert(card.path("mig_mode"), mode.to_owned())));
    Ok(SUCCESS)
}

fn create_gpu_instance(card: Handle, id: c_uint, at: Placement) -> Result<Handle, Code> {
    mig_state::reload();
    require_on(card)?;
    let profile = profile(card, id)?;
    if !profile.placements.contains(&at) {
        return Err(INVALID_ARGUMENT);
    }
    let overlaps = |it: Placement| it.start < at.start + at.size && at.start < it.start + it.size;
    let alike = card.gpu_instances().filter(|it| it.fact("gi_profile_id") == Ok(id));
    if card.gpu_instances().flat_map(placement).any(overlaps)
        || alike.count() >= profile.limit as usize
    {
        return Err(INSUFFICIENT_RESOURCES);
    }
    let mut free =
        (0..POSITIONS).map(|it| card.at(it)).filter(|it| it.fact::<c_uint>("gi_id").is_err());
    let instance = free.next().ok_or(INSUFFICIENT_RESOURCES)?;
    // As on real cards, an id says nothing of its start.
    let mut ids = (0..15).map(|it| (it + 7 + at.start) % 15);
    let gi_id = ids
        .find(|id| card.instance_with(&[("gi_id", *id)]).is_err())
        .ok_or(INSUFFICIENT_RESOURCES)?;
    let facts = [
        ("gi_id", gi_id),
        ("gi_profile", profile.index),
        ("gi_profile_id", id),
        ("gi_slices", profile.compute_slices),
        ("memory_mib", profile.memory),
        ("start", at.start),
        ("slices", at.size),
    ];
    mig_state::change(|all| set(all, instance, &facts));
    Ok(instance)
}

/// Only one, which is all that a caller here makes.
fn create_compute_instance(parent: Handle, id: c_uint) -> Result<Handle, Code> {
    let ComputeProfileInfo([_, slices, _, multiprocessors, ..]) =
        compute_profile_info(live(parent, "gi_id")?, id)?;
    if parent.fact::<c_uint>("ci_id").is_ok() {
        return Err(INSUFFICIENT_RESOURCES);
    }
    let (card, gi_id) = (parent.parent().fact::<String>("uuid")?, parent.fact::<c_uint>("gi_id")?);
    let facts = [
        ("ci_id", 0),
        ("ci_profile", id),
        ("ci_slices", slices),
        ("multiprocessors", multiprocessors),
    ];
    mig_state::change(|all| {
        let uuid =
            format!("{}-{}-{gi_id}", card.replace("GPU", "MIG"), mig_state::count(all, "cuts"));
        all.insert(parent.path("uuid"), uuid);
        set(all, parent, &facts);
    });
    Ok(parent)
}

/// A card's `monitor_holds` its `compute_instances` or its `gpu_instances`, and shows as no process.
fn require_unheld(instance: Handle, kind: &str) -> Result<(), Code> {
    let is_held = instance.parent().fact::<String>("monitor_holds").is_ok_and(|it| it == kind);
    if is_held || processes(instance).next().is_some() { Err(IN_USE) } else { Ok(()) }
}

fn destroy_compute_instance(instance: Handle) -> Result<(), Code> {
    require_unheld(live(instance, "ci_id")?, "compute_instances")?;
    let own = ["uuid", "ci_id", "ci_profile", "ci_slices"].map(|it| instance.path(it));
    mig_state::change(|all| all.retain(|path, _| !own.contains(path)));
    Ok(())
}

fn destroy_gpu_instance(instance: Handle) -> Result<(), Code> {
    require_unheld(live(instance, "gi_id")?, "gpu_instances")?;
    if instance.fact::<c_uint>("ci_id").is_ok() {
        return Err(IN_USE);
    }
    mig_state::change(|all| all.retain(|path, _| !path.starts_with(&instance.path(""))));
    Ok(())
}

/// Declares functions whose last arguments are the caller's pointers, which `$write` fills.
macro_rules! exports {
    ($($name:ident($($argument:ident: $kind:ty),*) = $write:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> Code {
            // SAFETY: the caller passes room for what the real function writes.
            unsafe { $write }
        }
    )*};
}

exports! {
    nvmlDeviceSetMigMode(card: Handle, mode: c_uint, activation: *mut Code) = put(activation, set_mode(card, mode));
    nvmlDeviceGetGpuInstanceProfileInfo(card: Handle, index: c_uint, out: *mut GpuProfileInfo) = put(out, gpu_profile_info(card, index));
    nvmlDeviceGetGpuInstancePossiblePlacements_v2(card: Handle, id: c_uint, out: *mut Placement, count: *mut c_uint) =
        put_list(out, count, profile(card, id).map(|it| it.placements));
    nvmlDeviceGetGpuInstances(card: Handle, id: c_uint, out: *mut Handle, count: *mut c_uint) =
        put_list(out, count, require_on(card).map(|()| card.gpu_instances().filter(|it| it.fact("gi_profile_id") == Ok(id)).collect()));
    nvmlDeviceCreateGpuInstanceWithPlacement(card: Handle, id: c_uint, at: *const Placement, out: *mut Handle) =
        put(out, at.as_ref().ok_or(INVALID_ARGUMENT).and_then(|at| create_gpu_instance(card, id, *at)));
    nvmlGpuInstanceGetComputeInstanceProfileInfo(parent: Handle, index: c_uint, _engine: c_uint, out: *mut ComputeProfileInfo) =
        put(out, compute_profile_info(parent, index));
    nvmlGpuInstanceGetComputeInstances(parent: Handle, id: c_uint, out: *mut Handle, count: *mut c_uint) =
        put_list(out, count, live(parent, "gi_id").map(|it| Vec::from_iter((it.fact("ci_profile") == Ok(id)).then_some(it))));
    nvmlGpuInstanceCreateComputeInstance(parent: Handle, id: c_uint, out: *mut Handle) = put(out, create_compute_instance(parent, id));
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlComputeInstanceDestroy(instance: Handle) -> Code {
    destroy_compute_instance(instance).err().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceDestroy(instance: Handle) -> Code {
    destroy_gpu_instance(instance).err().unwrap_or(SUCCESS)
}
