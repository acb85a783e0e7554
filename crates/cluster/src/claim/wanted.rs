//! The amounts that a claim asks of the chart's DeviceClasses, whoever allocates it.

use aliquot_model::account::claim::{LEAST_COMPUTE, default_compute};
use aliquot_model::{Ask, Compute, Memory, Mib, Vendor};
use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceClassSpec, DeviceRequest, ResourceClaimSpec,
};

use crate::object::thousandths;
use crate::slice::{COMPUTE, DRIVER, MEMORY};

/// The chart's DeviceClasses.
pub const MIG_CLASS: &str = "mig.aliquot.dev";
const CLASSES: [(&str, Vendor); 3] = [
    ("nvidia.aliquot.dev", Vendor::Nvidia),
    (MIG_CLASS, Vendor::Nvidia),
    ("amd.aliquot.dev", Vendor::Amd),
];

pub fn is_charts(class: &str) -> bool {
    CLASSES.iter().any(|(name, _)| *name == class)
}

/// For a user's class that plainly selects one vendor's devices of ours, the chart's class of which
/// the same request takes no more.
pub fn least_like(class: &DeviceClassSpec) -> Option<&'static str> {
    let texts =
        class.selectors.iter().flatten().filter_map(|it| Some(&*it.cel.as_ref()?.expression));
    let text: String = texts.flat_map(str::chars).filter(|it| !" \n\"'".contains(*it)).collect();
    let is_selected = |(_, vendor): &(_, Vendor)| {
        text.contains(&format!("vendor=={}", vendor.to_string().to_lowercase()))
    };
    let is_plain = text.contains(DRIVER) && !text.contains("||") && !text.contains("!(");
    Some(CLASSES.into_iter().rev().find(is_selected).filter(|_| is_plain)?.0)
}

/// The class of each request that has no alternatives.
pub fn classes_mut(spec: &mut ResourceClaimSpec) -> impl Iterator<Item = &mut String> {
    let requests = spec.devices.iter_mut().flat_map(|it| it.requests.iter_mut().flatten());
    requests.filter_map(|it| Some(&mut it.exactly.as_mut()?.device_class_name))
}

type Amounts = std::collections::BTreeMap<String, crate::Written>;

pub(super) fn amounts(written: &Amounts) -> (Option<Mib>, Option<Compute>) {
    let whole = |name| written.get(name).map(|it| thousandths(it).div_ceil(1000));
    let memory = |bytes: u128| bytes.div_ceil(Mib::BYTES.into()).try_into().unwrap_or(u64::MAX);
    let compute = |percent: u128| Compute::from_percent(percent.try_into().unwrap_or(u8::MAX));
    (whole(MEMORY).map(memory).map(Mib), whole(COMPUTE).map(compute))
}

/// A request for one of the chart's classes. Of alternatives it is the last, which asks the least.
#[derive(Debug, PartialEq, Eq)]
pub struct Wanted<'a> {
    pub class: &'a str,
    pub vendor: Vendor,
    pub count: u32,
    pub memory: Option<Mib>,
    pub compute: Option<Compute>,
}

impl<'a> Wanted<'a> {
    pub(super) fn of(request: &'a DeviceRequest) -> Option<Self> {
        let of = |class: &'a str, count: Option<i64>, capacity: &Option<CapacityRequirements>| {
            let written = capacity.as_ref().and_then(|it| it.requests.as_ref());
            let (memory, compute) = written.map(amounts).unwrap_or_default();
            let (_, vendor) = CLASSES.into_iter().find(|(name, _)| *name == class)?;
            let count = count.unwrap_or(1).max(1).try_into().unwrap_or(u32::MAX);
            Some(Self { class, vendor, count, memory, compute })
        };
        let mut alternatives = request.first_available.iter().flatten().rev();
        match &request.exactly {
            Some(it) => of(&it.device_class_name, it.count, &it.capacity),
            None => alternatives.find_map(|it| of(&it.device_class_name, it.count, &it.capacity)),
        }
    }

    /// With the defaults that a ResourceSlice states. Any MIG instance will do for one that names no size.
    pub fn ask(&self) -> Ask {
        let (whole, least) = (Ask::whole(self.vendor, None, self.count), Mib(1));
        let memory = self.memory.map(|it| Memory::Amount(it.max(least)));
        if self.class == MIG_CLASS {
            let compute = self.compute.unwrap_or_default();
            return Ask { memory: memory.unwrap_or(Memory::Amount(least)), compute, ..whole };
        }
        match (memory, self.compute.unwrap_or(default_compute(self.vendor)).max(LEAST_COMPUTE)) {
            (None, LEAST_COMPUTE) => whole,
            (memory, compute) => Ask { memory: memory.unwrap_or(Memory::ALL), compute, ..whole },
        }
    }
}

pub(super) fn requests(spec: &ResourceClaimSpec) -> impl Iterator<Item = &DeviceRequest> {
    spec.devices.iter().flat_map(|it| it.requests.iter().flatten())
}

pub fn wanted(spec: &ResourceClaimSpec) -> Vec<Wanted<'_>> {
    requests(spec).filter_map(Wanted::of).collect()
}
