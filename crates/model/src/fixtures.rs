//! Builders for the tests of this crate, and of those above it.
#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::hardware::mig_products::Product;
use crate::{
    Ask, Cap, Compute, ContainerAsk, Device, DeviceId, Dimension, Index, Inventory, Memory, Meter,
    Mib, Minor, Mode, Part, Profile, Quota, Request, Role, Slicing, Vendor,
};

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Shared NVIDIA cards of these sizes, with the ids `0`, `1` and so on.
pub fn cards(sizes: &[u64]) -> Inventory {
    let device = |(index, size): (u32, &u64)| {
        let id = DeviceId(index.to_string());
        Device::new(id, Vendor::Nvidia, Index(index), Minor(index), "NVIDIA A10".into(), Mib(*size))
    };
    Inventory { devices: (0..).zip(sizes).map(device).collect() }
}

pub fn mig(name: &str) -> Profile {
    Profile::of_resource(&format!("nvidia.com/mig-{name}")).unwrap().1
}

/// Cuts a card into MIG instances of these profiles and sizes, with ids such as `0.1`.
pub fn cut(inventory: &mut Inventory, card: usize, instances: &[(&str, u64)]) {
    let parent = inventory.devices[card].clone();
    (inventory.devices[card].mode, inventory.devices[card].slots) = (Mode::Mig, 0);
    inventory.devices.extend(instances.iter().enumerate().map(|(at, (name, size))| Device {
        id: DeviceId(format!("{card}.{at}")),
        memory: Mib(*size),
        part: Part::Instance { card: parent.id.clone(), profile: mig(name) },
        offered_by_profile: true,
        mode: Mode::Whole,
        slots: 1,
        ..parent.clone()
    }));
}

pub fn a100_slicing() -> Slicing {
    Product::named("NVIDIA A100-SXM4-40GB").unwrap().slicing()
}

/// A100s of 40 GB that Aliquot cuts, with the ids `0`, `1` and so on.
pub fn a100s(count: usize, mode: Mode) -> Inventory {
    let mut inventory = cards(&vec![40960; count]);
    inventory.devices.iter_mut().for_each(|it| it.cut_on_demand(mode, a100_slicing()));
    inventory
}

pub fn instances(name: &str, count: u32) -> Ask {
    Ask::whole(Vendor::Nvidia, Some(mig(name)), count)
}

/// One cap on NVIDIA cards, in MiB or thousandths.
pub fn quota(dimension: Dimension, limit: u128) -> Quota {
    let meter = Meter { vendor: Vendor::Nvidia, dimension };
    Quota { caps: vec![Cap { key: "its key".into(), meter, limit }], ..Quota::default() }
}

/// The same, as a guarantee.
pub fn guarantee(dimension: Dimension, amount: u128) -> Quota {
    Quota { guarantees: quota(dimension, amount).caps, ..Quota::default() }
}

pub fn share(memory: u64, compute_percent: u8) -> Ask {
    let compute = Compute::from_percent(compute_percent);
    Ask { memory: Memory::Amount(Mib(memory)), compute, ..whole(1) }
}

pub fn whole(count: u32) -> Ask {
    Ask::whole(Vendor::Nvidia, None, count)
}

/// Its containers are named `c0`, `c1` and so on.
pub fn pod(containers: &[(Role, Ask)]) -> Request {
    let named = |(at, (role, ask)): (usize, &(Role, Ask))| ContainerAsk {
        container: format!("c{at}"),
        role: *role,
        ask: *ask,
    };
    Request { asks: containers.iter().enumerate().map(named).collect(), ..Request::default() }
}

pub fn app(ask: Ask) -> Request {
    pod(&[(Role::App, ask)])
}

/// Pods of up to three containers, for cards of about 10 MiB.
pub fn any_request() -> impl Strategy<Value = Request> {
    let memory = prop_oneof![
        4 => (1..=8u64).prop_map(|amount| Memory::Amount(Mib(amount))),
        1 => (1..=100u8).prop_map(Memory::Percent),
    ];
    let compute = prop::sample::select(&[10, 10, 30, 30, 60, 100][..]);
    let role = prop::sample::select(&[Role::App, Role::App, Role::Init, Role::Sidecar][..]);
    let container = (role, 1..=2u32, memory, compute).prop_map(|(role, count, memory, compute)| {
        (role, Ask { count, memory, ..share(1, compute) })
    });
    prop::collection::vec(container, 1..=3).prop_map(|mut containers| {
        containers.sort_by_key(|(role, _)| *role == Role::App);
        pod(&containers)
    })
}
