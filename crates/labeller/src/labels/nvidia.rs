//! The labels of NVIDIA's GPU Feature Discovery. Selectors depend on its oddities, so they stay.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aliquot_devices::nvidia::description::{Card, Facts, Vgpu};
use aliquot_model::hardware::profile::single_flaw;
use aliquot_model::{MigStrategy, Vendor};

use super::neutral;
use super::set::{Labels, hyphenated, tally, unanimous};

const GPU: &str = "nvidia.com/gpu";
pub const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";

/// What is written under `gpu.` or `mig-PROFILE.` for a kind of MIG instance.
pub(crate) const SLICE_SUFFIXES: [&str; 13] = [
    "product",
    "count",
    "replicas",
    "sharing-strategy",
    "memory",
    "multiprocessors",
    "slices.gi",
    "slices.ci",
    "engines.copy",
    "engines.decoder",
    "engines.encoder",
    "engines.jpeg",
    "engines.ofa",
];

/// All the others, after `nvidia.com/`.
pub(crate) const OTHER_NAMES: [&str; 25] = [
    "gfd.timestamp",
    "cuda.driver-version.full",
    "cuda.driver-version.major",
    "cuda.driver-version.minor",
    "cuda.driver-version.revision",
    "cuda.driver.major",
    "cuda.driver.minor",
    "cuda.driver.rev",
    "cuda.runtime-version.full",
    "cuda.runtime-version.major",
    "cuda.runtime-version.minor",
    "cuda.runtime.major",
    "cuda.runtime.minor",
    "gpu.machine",
    "gpu.compute.major",
    "gpu.compute.minor",
    "gpu.family",
    "gpu.mode",
    "gpu.clique",
    "mig.capable",
    "mig.strategy",
    "mps.capable",
    "vgpu.present",
    "vgpu.host-driver-version",
    "vgpu.host-driver-branch",
];

/// It leaves alone the GPU Operator's labels, such as `gpu.present` and `mig.config`.
pub fn owns(key: &str) -> bool {
    let Some(name) = key.strip_prefix("nvidia.com/") else { return false };
    let ends_a_slice_set = |suffix: &&str| {
        let resource = name.strip_suffix(suffix).and_then(|rest| rest.strip_suffix('.'));
        resource.is_some_and(|it| it == "gpu" || it.starts_with("mig-"))
    };
    OTHER_NAMES.contains(&name) || SLICE_SUFFIXES.iter().any(ends_a_slice_set)
}

/// The `sharing` of NVIDIA's config. It changes labels only.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    pub is_mps: bool,
    pub is_renamed: bool,
    /// By resource name.
    pub replicas: BTreeMap<String, u32>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("MPS sharing is configured, but a card has MIG on; use timeSlicing, or turn MIG off")]
pub struct MpsWithMig;

pub fn labels(
    facts: &Facts,
    strategy: MigStrategy,
    sharing: &Sharing,
) -> Result<Labels, MpsWithMig> {
    let mut labels = Labels::default();
    let mut set = |name: &str, value: &str| labels.set(&format!("nvidia.com/{name}"), value);
    if facts.vgpu != Vgpu::Unknown {
        set("vgpu.present", &(facts.vgpu != Vgpu::Absent).to_string());
    }
    if let Vgpu::Present(Some((version, branch))) = &facts.vgpu {
        set("vgpu.host-driver-version", version);
        set("vgpu.host-driver-branch", branch);
    }
    let cards = &facts.cards;
    if cards.is_empty() {
        return Ok(labels);
    }
    if sharing.is_mps && cards.iter().any(|card| card.instances.is_some()) {
        return Err(MpsWithMig);
    }

    versions(facts, &mut set);
    set("gpu.machine", &hyphenated(facts.machine.as_deref().unwrap_or("unknown")));
    set("mig.capable", &cards.iter().any(|card| card.mig_capable).to_string());
    set("mps.capable", &sharing.is_mps.to_string());
    let mode = match unanimous(cards.iter().map(|card| card.pci_class)).flatten() {
        Some(0x03_0000) => "graphics",
        Some(0x03_0200) => "compute",
        _ => "unknown",
    };
    set("gpu.mode", mode);
    if let Some(clique) = unanimous(cards.iter().filter_map(|card| card.clique.as_ref())) {
        set("gpu.clique", clique);
    }
    whole_cards(&mut labels, cards, sharing);
    mig(&mut labels, cards, strategy, sharing);
    Ok(labels)
}

/// What the labels above cannot say of a node with several products.
pub fn other_products(facts: &Facts) -> Labels {
    let cards = facts.cards.iter().map(|card| (Vendor::Nvidia, card.name.as_str(), card.memory));
    let is_mixed = tally(facts.cards.iter().map(|card| (&card.name, card.memory))).len() > 1;
    if is_mixed { neutral::by_product(cards) } else { Labels::default() }
}

fn versions(facts: &Facts, set: &mut impl FnMut(&str, &str)) {
    if let Some(full) = &facts.driver_version {
        set("cuda.driver-version.full", full);
        let mut parts = full.split('.');
        for (name, older_name) in [("major", "major"), ("minor", "minor"), ("revision", "rev")] {
            let part = parts.next().unwrap_or("");
            set(&format!("cuda.driver-version.{name}"), part);
            set(&format!("cuda.driver.{older_name}"), part);
        }
    }
    if let Some(number) = facts.cuda_version {
        let (major, minor) = ((number / 1000).to_string(), (number % 1000 / 10).to_string());
        set("cuda.runtime-version.full", &format!("{major}.{minor}"));
        for prefix in ["cuda.runtime-version", "cuda.runtime"] {
            set(&format!("{prefix}.major"), &major);
            set(&format!("{prefix}.minor"), &minor);
        }
    }
}

/// They describe one product: of those with MIG off if there are any, the commonest, then the
/// first by name.
fn whole_cards(labels: &mut Labels, cards: &[Card], sharing: &Sharing) {
    let counts = tally(cards.iter().map(|card| &card.name));
    let rank =
        |card: &&Card| (card.instances.is_none(), counts[&card.name], Reverse(card.name.clone()));
    let Some(card) = cards.iter().max_by_key(rank) else { return };
    let sharing = card.instances.is_none().then_some(sharing);
    resource(labels, GPU, &hyphenated(&card.name), counts[&card.name], sharing);
    let sizes = cards.iter().filter(|other| other.name == card.name).map(|other| other.memory.0);
    if let Some(least) = sizes.filter(|size| *size > 0).min() {
        labels.set("nvidia.com/gpu.memory", least);
    }
    if let Some((major, minor)) = card.compute_capability.filter(|(major, _)| *major != 0) {
        labels.set("nvidia.com/gpu.compute.major", major);
        labels.set("nvidia.com/gpu.compute.minor", minor);
        labels.set("nvidia.com/gpu.family", family(major, minor));
    }
}

/// With no `sharing` at all, the replicas are 0: that marks cards that have MIG on.
fn resource(
    labels: &mut Labels,
    name: &str,
    product: &str,
    count: usize,
    sharing: Option<&Sharing>,
) {
    let replicas = sharing.map_or(0, |sharing| sharing.replicas.get(name).copied().unwrap_or(1));
    let (strategy, suffix) = match sharing.filter(|_| replicas > 1) {
        None => ("none", ""),
        Some(it) => (
            if it.is_mps { "mps" } else { "time-slicing" },
            if it.is_renamed { "" } else { "-SHARED" },
        ),
    };
    labels.set(&format!("{name}.product"), format!("{product}{suffix}"));
    labels.set(&format!("{name}.count"), count);
    labels.set(&format!("{name}.replicas"), replicas);
    labels.set(&format!("{name}.sharing-strategy"), strategy);
}

fn mig(labels: &mut Labels, cards: &[Card], strategy: MigStrategy, sharing: &Sharing) {
    let is_single = strategy == MigStrategy::Single;
    if strategy == MigStrategy::None {
        return;
    }
    labels.set("nvidia.com/mig.strategy", if is_single { "single" } else { "mixed" });
    let profiles =
        |card: &Card| Some(card.instances.as_ref()?.iter().map(|it| it.profile).collect());
    let flaw = single_flaw(cards.iter().map(profiles)).filter(|_| is_single);
    if let Some((flaw, first)) = flaw.zip(cards.iter().find(|card| card.instances.is_some())) {
        labels.notes.push(format!("the MIG strategy is single, but {flaw}; use mixed"));
        resource(labels, GPU, &format!("{}-MIG-INVALID", hyphenated(&first.name)), 0, None);
        labels.set("nvidia.com/gpu.sharing-strategy", "");
        return labels.set("nvidia.com/gpu.memory", 0);
    }

    let mut kinds = BTreeMap::new();
    for card in cards {
        for instance in card.instances.iter().flatten() {
            kinds.entry(instance.profile).or_insert((card, instance, 0)).2 += 1;
        }
    }
    for (profile, (card, first, count)) in kinds {
        let name = if is_single { GPU.to_owned() } else { profile.resource(Vendor::Nvidia) };
        resource(
            labels,
            &name,
            &format!("{}-MIG-{profile}", hyphenated(&card.name)),
            count,
            Some(sharing),
        );
        labels.set(&format!("{name}.memory"), first.memory.0);
        for (suffix, value) in SLICE_SUFFIXES[5..].iter().zip(first.attributes) {
            labels.set(&format!("{name}.{suffix}"), value);
        }
    }
}

fn family(major: i32, minor: i32) -> &'static str {
    match (major, minor) {
        (1, _) => "tesla",
        (2, _) => "fermi",
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10 | 12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    }
}
