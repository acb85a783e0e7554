mod brute_force;
mod choice;
mod fit;
mod headroom;
mod quota;
mod remedy;

use super::*;
use crate::assignment::Grant;
use crate::books::PodUid;
use crate::fixtures::{app, cards, cut, pod, share, whole};
use crate::inventory::{Device, Health, Inventory, Mode, Vendor};
use crate::links::{Link, LinkKind};
use crate::profile::Profile;
use crate::request::Role::{App, Init, Sidecar};
use crate::request::{Ask, Memory};
use crate::units::Mib;
use crate::wishes::Wishes;

fn fleet(nodes: &[(&str, Inventory)]) -> Books {
    let mut books = Books::default();
    for (name, inventory) in nodes {
        books.set_inventory(name, Ok(inventory.clone()));
    }
    books
}

fn ash(sizes: &[u64]) -> Books {
    fleet(&[("ash", cards(sizes))])
}

/// A pod of one container, with annotations written as `key=value key=value`.
fn wishing(annotations: &str, ask: Ask) -> Request {
    let pairs = annotations.split(' ').filter_map(|pair| pair.split_once('='));
    Request { wishes: Wishes::read(pairs, &mut Vec::new()).unwrap(), ..app(ask) }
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

/// Books the pod and spells its place as `node card,card card`, or says why `ash` refuses it.
fn book_by(policy: Policy, books: &mut Books, request: &Request) -> Result<String, String> {
    let mut placer = Placer::new(request, policy, books);
    let placement = placer.best(|_| true);
    let placement = placement.ok_or_else(|| placer.explain(books.node("ash")).to_string())?;
    drop(placer);
    let uid = PodUid(books.holders().count().to_string().into());
    books.hold(&uid, &placement.node, placement.holding(request));
    let ids = |grants: &Vec<Grant>| grants.iter().map(|g| &*g.id.0).collect::<Vec<_>>().join(",");
    let cards: Vec<_> = placement.assignment.containers.values().map(ids).collect();
    Ok(format!("{} {}", placement.node, cards.join(" ")))
}

fn book(books: &mut Books, request: &Request) -> Result<String, String> {
    book_by(Policy::default(), books, request)
}

fn booked_memory(books: &Books) -> Vec<u64> {
    books.node("ash").unwrap().cards().iter().map(|card| card.load.memory.0).collect()
}
