//! The page's markup. The templates escape every value.

use aliquot_cluster::view::{CardView, NodeView, PodView, SlicesView};
use aliquot_model::{Compute, Mib, Place};
use maud::{DOCTYPE, Markup, html};
use serde::Deserialize;

use super::teams;
use crate::fleet::Fleet;
use crate::overview::{Totals, Waiting};

/// A browser stays quick with this many, and search reaches the rest.
const NODES_A_PAGE: usize = 48;
const WAITING_SHOWN: usize = 20;

/// As many as `page.css` has.
const COLOURS: usize = 6;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    q: String,
    page: usize,
}

/// Each word must be in one of a thing's texts, in any letter case.
struct Words(Vec<String>);

impl Words {
    fn are_in(&self, texts: impl FnOnce() -> Vec<String>) -> bool {
        self.0.is_empty() || {
            let text = texts().join(" ").to_lowercase();
            self.0.iter().all(|word| text.contains(word))
        }
    }

    fn find(&self, node: &NodeView, card: &CardView) -> bool {
        self.are_in(|| {
            let own = [node.name.clone(), card.kind(), card.uuid.to_string()];
            let states =
                node.closed.clone().into_iter().chain(card.hindrance()).chain(card.badge());
            let profiles =
                card.pods.iter().flat_map(PodView::places).map(|it| it.profile.to_string());
            own.into_iter()
                .chain(states)
                .chain(profiles)
                .chain(card.pods.iter().map(qualified))
                .collect()
        })
    }
}

fn qualified(pod: &PodView) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

fn gib(memory: Mib) -> String {
    format!("{:.1} GiB", memory.0 as f64 / 1024.0)
}

pub fn page(all: &Fleet, search: &Search) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Aliquot" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script type="module" src="page.js" {}
            }
            body {
                header {
                    h1 { "Aliquot" }
                    form #search role="search" {
                        input type="search" name="q" value=(search.q) autofocus aria-label="Search"
                            placeholder="Search nodes, products, pods, “unhealthy”";
                    }
                }
                p #gone .warning hidden { "This is out of date: aliquot dashboard has stopped." }
                main { (fleet(all, search)) }
            }
        }
    }
}

pub fn fleet(fleet: &Fleet, search: &Search) -> Markup {
    let Fleet { overview, warnings, tenant, .. } = fleet;
    let words = Words(search.q.to_lowercase().split_whitespace().map(String::from).collect());
    let has_match = |node: &&NodeView| {
        node.cards.iter().any(|card| words.find(node, card))
            || words.are_in(|| vec![node.name.clone()])
    };
    let nodes: Vec<_> = overview.nodes.iter().filter(has_match).collect();
    let is_found = |it: &&Waiting| {
        words.are_in(|| vec![format!("{}/{} waiting", it.namespace, it.name), it.reason.clone()])
    };
    let waiting: Vec<_> = overview.waiting.iter().filter(is_found).collect();
    let pages = nodes.len().div_ceil(NODES_A_PAGE).max(1);
    let page = search.page.min(pages - 1);
    let cards = overview.nodes.iter().flat_map(|node| &node.cards);
    let vendors: Vec<_> = Totals::by_vendor(cards.clone()).collect();
    let idle = vendors.iter().map(|(vendor, it)| format!("{} {vendor}", it.idle));
    let (all, share) =
        (Totals::of(cards), |part: Mib, of: Mib| format!("{:.0}%", percent(part.0, of.0)));
    let figures = [
        ("cards", all.cards.to_string()),
        (
            "idle",
            if vendors.len() > 1 {
                idle.collect::<Vec<_>>().join(", ")
            } else {
                all.idle.to_string()
            },
        ),
        ("unhealthy or cordoned", all.out.to_string()),
        ("of memory booked", share(all.booked, all.memory)),
        ("in use", all.used.map_or("–".to_owned(), |used| share(used, all.measured))),
        ("largest gap", gib(all.largest_gap)),
        ("waiting", overview.waiting.len().to_string()),
    ];
    html! {
        @for warning in warnings { p .warning { (warning) } }
        @if let Some(own) = tenant { p .quiet { "Only the pods of the namespace " (own) " are shown." } }
        ul .figures { @for (label, figure) in figures { li { b { (figure) } " " (label) } } }
        @if !waiting.is_empty() {
            section .waiting {
                h2 { "Waiting" }
                dl { @for pod in waiting.iter().take(WAITING_SHOWN) { dt { (pod.namespace) "/" (pod.name) } dd { (pod.reason) } } }
                @if waiting.len() > WAITING_SHOWN { p .quiet { (waiting.len() - WAITING_SHOWN) " more; search to find one." } }
            }
        }
        (teams::tables(fleet, |row| words.are_in(|| row.to_vec())))
        p .quiet #count {
            (nodes.len()) " of " (overview.nodes.len()) " nodes. A bar is a card’s memory, and a block a pod’s share, underlined as far as it is in use."
        }
        .nodes {
            @for node in nodes.iter().skip(page * NODES_A_PAGE).take(NODES_A_PAGE) {
                section .node {
                    h2 { (node.name) }
                    @if let Some(why) = &node.closed { p .warning { "Takes no GPU pods: " (why) } }
                    @for it in node.cards.iter().filter(|it| words.find(node, it)) { (card(it)) }
                }
            }
        }
        @if pages > 1 {
            nav {
                button form="search" name="page" value=(page.saturating_sub(1)) disabled[page == 0] { "Previous" }
                " Page " (page + 1) " of " (pages) " "
                button form="search" name="page" value=(page + 1) disabled[page + 1 == pages] { "Next" }
            }
        }
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn card(card: &CardView) -> Markup {
    html! {
        .card {
            p {
                span title=(card.uuid) { b { (card.name) } " " (card.kind()) @if let Some(it) = card.badge() { " · " (it) } }
                span .free {
                    @if card.free.memory.is_zero() { "no room" } @else { (gib(card.free.memory)) " and " (card.free.compute) " free" }
                }
            }
            svg role="img" aria-label={ (card.booked.memory) " of " (card.memory) " booked" } {
                @match card.mig.as_ref().filter(|_| card.is_cut() && card.pods.iter().all(|it| !it.places().is_empty())) {
                    Some(mig) => (slices(card, mig)),
                    None => (shares(card)),
                }
            }
            @if let Some(why) = card.hindrance() { p .hindrance { (why) } }
        }
    }
}

fn shares(card: &CardView) -> Markup {
    // Under overcommit the shares add up to more than the card.
    let scale = card.memory.max(card.booked.memory.saturating_add(card.foreign));
    let width = |part: Mib| format!("{:.2}%", percent(part.0, scale.0));
    let named = card.pods.iter().map(|it| it.booked.memory).fold(Mib(0), Mib::saturating_add);
    let unnamed = card.booked.memory.saturating_sub(named);
    let starts = card.pods.iter().scan(Mib(0), |next, pod| {
        Some(std::mem::replace(next, next.saturating_add(pod.booked.memory)))
    });
    html! {
        @for (pod, start) in card.pods.iter().zip(starts) {
            (block(pod, [width(start), width(pod.booked.memory)], None))
        }
        @if !unnamed.is_zero() {
            rect .booked x=(width(named)) width=(width(unnamed)) height="100%" { title { (unnamed) " is booked by other namespaces" } }
        }
        @if !card.foreign.is_zero() {
            rect .foreign x=(width(card.booked.memory)) width=(width(card.foreign)) height="100%" {
                title { (card.foreign) " is used by processes that Aliquot did not place" }
            }
        }
    }
}

/// Each instance is drawn on its own memory slices.
fn slices(card: &CardView, mig: &SlicesView) -> Markup {
    let width = |slices: u32| format!("{:.2}%", percent(slices.into(), mig.slices.into()));
    let span = |place: Place| [width(place.start.into()), width(place.slices.into())];
    html! {
        @for at in 0..mig.slices { rect .edge .slice x=(width(at)) width=(width(1)) height="100%" {} }
        @for place in &mig.taken {
            @let [x, width] = span(*place);
            rect .foreign x=(x) width=(width) height="100%" {
                title { (place) " was not cut by Aliquot, or cannot be destroyed yet" }
            }
        }
        @for pod in &card.pods { @for place in pod.places() { (block(pod, span(place), Some(place))) } }
    }
}

fn block(pod: &PodView, [x, width]: [String; 2], place: Option<Place>) -> Markup {
    // A namespace has one colour all over the page.
    let colour = pod.namespace.bytes().map(usize::from).sum::<usize>() % COLOURS;
    html! {
        svg x=(x) width=(width) class={ "pod c" (colour) } {
            title { (account(pod)) @if let Some(place) = place { "; " (place) } }
            rect .booked width="100%" height="100%" {}
            @if let Some(used) = pod.used {
                rect .used width={ (format!("{:.1}", percent(used.memory.0, pod.booked.memory.0))) "%" } y="75%" height="25%" {}
            }
            text x="5" y="15" { @if let Some(place) = place { (place.profile) " " } (pod.name) }
            rect .edge width="100%" height="100%" {}
        }
    }
}

fn account(pod: &PodView) -> String {
    let compute = Some(pod.booked.compute).filter(|it| *it != Compute::NONE);
    let and = |compute: Option<String>| compute.map(|it| format!(" and {it}")).unwrap_or_default();
    let used = pod
        .used
        .map(|it| format!(", {}{} used", it.memory, and(it.percent.map(|it| format!("{it}%")))));
    let booked = format!("{}{} booked", pod.booked.memory, and(compute.map(|it| it.to_string())));
    let cause = pod.unenforced().map(|why| format!("; not held to its share, as {why}"));
    format!("{}: {booked}{}{}", qualified(pod), used.unwrap_or_default(), cause.unwrap_or_default())
}
