//! Reads what the labels and the inventory both need. A fact that is missing costs only itself.

use aliquot_model::{DeviceId, Index, Mib, Minor, Profile};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::description::{Card, Facts, Instance};
use super::{ffi, vgpu};
use crate::host::HostRoot;

/// The display adapters of DGX workstations, which run no pods.
const IGNORED: [&str; 2] = ["DGX Display", "NVIDIA DGX Display"];

#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub facts: Facts,
    pub problems: Vec<String>,
    /// Whether the driver lists a card or an instance that does not answer.
    pub has_silent_card: bool,
}

impl Reading {
    /// What can be said with no driver.
    pub fn without_driver(host: &HostRoot) -> Self {
        let machine = host.attribute("/sys/class/dmi/id/product_name");
        Self {
            facts: Facts { machine, vgpu: vgpu::detect(host), ..Facts::default() },
            ..Self::default()
        }
    }

    pub(super) fn new(nvml: &Nvml, host: &HostRoot) -> Result<Self, NvmlError> {
        let mut reading = Self::without_driver(host);
        for index in 0..nvml.device_count()? {
            match nvml
                .device_by_index(index)
                .and_then(|device| card(host, index, &device, &mut reading))
            {
                Ok(card) if IGNORED.contains(&card.name.as_str()) => {}
                Ok(card) => reading.facts.cards.push(card),
                Err(cause) => {
                    reading.problems.push(format!("card {index} does not answer: {cause}"));
                    reading.has_silent_card = true;
                }
            }
        }
        reading.facts.driver_version = nvml.sys_driver_version().ok();
        reading.facts.cuda_version = nvml.sys_cuda_driver_version().ok();
        Ok(reading)
    }
}

fn card(
    host: &HostRoot,
    index: u32,
    device: &Device,
    reading: &mut Reading,
) -> Result<Card, NvmlError> {
    let pci = supported(device.pci_info())?.and_then(|info| sysfs_address(&info.bus_id));
    let class = pci.as_ref().and_then(|address| host.pci_attribute(address, "class"));
    let bytes = ffi::total_bytes(device).unwrap_or(0);
    let mig_mode = supported(device.mig_mode())?;
    let mut instances = mig_mode.as_ref().filter(|mode| mode.current != 0).map(|_| Vec::new());
    if let Some(instances) = &mut instances {
        for position in 0..device.mig_device_count()? {
            let found = match device.mig_device_by_index(position) {
                Err(NvmlError::NotFound | NvmlError::InvalidArg) => continue,
                found => found,
            };
            let skipped =
                |why: String| format!("MIG instance {position} of card {index} is skipped: {why}");
            match found.and_then(|found| instance(device, &found, bytes)) {
                Ok(Some(instance)) => instances.push(instance),
                Ok(None) => reading
                    .problems
                    .push(skipped("its profile has no known name; upgrade Aliquot".into())),
                Err(cause) => {
                    reading
                        .problems
                        .push(skipped(format!("{cause}; reading it needs a privileged container")));
                    reading.has_silent_card = true;
                }
            }
        }
    }
    Ok(Card {
        id: DeviceId(device.uuid()?),
        index: Index(index),
        minor: Minor(device.minor_number()?),
        pci,
        pci_class: class.and_then(|hex| u32::from_str_radix(hex.trim_start_matches("0x"), 16).ok()),
        name: supported(device.name())?.unwrap_or_else(|| "NVIDIA GPU".to_owned()),
        memory: Mib::within_bytes(bytes),
        compute_capability: device.cuda_compute_capability().ok().map(|it| (it.major, it.minor)),
        clique: ffi::clique(device),
        mig_capable: mig_mode.is_some(),
        instances,
    })
}

fn instance(
    card: &Device,
    device: &Device,
    card_bytes: u64,
) -> Result<Option<Instance>, NvmlError> {
    let (id, ids, it) =
        (DeviceId(device.uuid()?), ffi::instance_ids(device)?, device.attributes()?);
    let memory = Mib(it.memory_size_mb);
    let attributes = [
        it.multiprocessor_count,
        it.gpu_instance_slice_count,
        it.compute_instance_slice_count,
        it.shared_copy_engine_count,
        it.shared_decoder_count,
        it.shared_encoder_count,
        it.shared_jpeg_count,
        it.shared_ofa_count,
    ];
    let name = |index| Profile::mig(index, it.compute_instance_slice_count, memory, card_bytes);
    let profile = ffi::profile_index(card, ids.gpu)?.and_then(name);
    Ok(profile.map(|profile| Instance { id, ids, profile, memory, attributes }))
}

/// Tells a fact that this card or driver does not have from a failure.
fn supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => Ok(None),
        answer => answer.map(Some),
    }
}

/// NVML writes `00000000:1A:00.0` where sysfs has `0000:1a:00.0`.
pub(super) fn sysfs_address(bus_id: &str) -> Option<String> {
    let (domain, rest) = bus_id.split_once(':')?;
    Some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase()))
}
