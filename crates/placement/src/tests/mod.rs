mod brute_force;
mod choice;
mod fit;
mod headroom;
mod instances;
mod quota;
mod remedy;

use aliquot_model::Role::{App, Init, Sidecar};
use aliquot_model::fixtures::{app, cards, cut, mig, pod, share, whole};
use aliquot_model::{
    Ask, Constraints, Device, Grant, Health, Inventory, Link, LinkKind, Memory, Mib, Mode, Policy,
    Profile, Request, Uid, Vendor,
};

use super::*;

fn fleet(nodes: &[(&str, Inventory)]) -> ClusterState {
    let mut cluster = ClusterState::default();
    for (name, inventory) in nodes {
        cluster.set_inventory(name, Ok(inventory.clone()));
    }
    cluster
}

fn ash(sizes: &[u64]) -> ClusterState {
    fleet(&[("ash", cards(sizes))])
}

/// A pod of one container, with annotations written as `key=value key=value`.
fn annotated(annotations: &str, ask: Ask) -> Request {
    let pairs = annotations.split(' ').filter_map(|pair| pair.split_once('='));
    Request { constraints: Constraints::read(pairs, &mut Vec::new()).unwrap(), ..app(ask) }
}

/// Equal cards, each of which reports `link` to each other.
fn linked(count: usize, link: impl Fn(usize, usize) -> (LinkKind, Option<u32>)) -> Inventory {
    let mut inventory = cards(&vec![100; count]);
    for (one, device) in inventory.devices.iter_mut().enumerate() {
        let link_to = |other: usize| {
            let (kind, count) = link(one, other);
            Link { to: other.to_string(), kind, count }
        };
        device.pci = Some(one.to_string());
        device.links = (0..count).filter(|other| *other != one).map(link_to).collect();
    }
    inventory
}

/// Places the pod and spells its place as `node card,card card`, or says why `ash` refuses it.
fn place_by(
    policy: Policy,
    cluster: &mut ClusterState,
    request: &Request,
) -> Result<String, String> {
    let mut placer = Placer::new(request, policy, cluster);
    let placement = placer.best(|_| true);
    let placement = placement.ok_or_else(|| placer.explain(cluster.node("ash")).to_string())?;
    drop(placer);
    let uid = Uid(cluster.holders().count().to_string().into());
    cluster.hold(&uid, &placement.node, placement.holder(request));
    let ids = |grants: &Vec<Grant>| grants.iter().map(|g| &*g.id.0).collect::<Vec<_>>().join(",");
    let cards: Vec<_> = placement.assignment.containers.values().map(ids).collect();
    Ok(format!("{} {}", placement.node, cards.join(" ")))
}

fn place(cluster: &mut ClusterState, request: &Request) -> Result<String, String> {
    place_by(Policy::default(), cluster, request)
}

fn booked_memory(cluster: &ClusterState) -> Vec<u64> {
    cluster.node("ash").unwrap().cards().iter().map(|card| card.load.memory.0).collect()
}
