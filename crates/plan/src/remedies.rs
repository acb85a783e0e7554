//! What an expert would tell the owner of a pod that no node can take. Each has been tried.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_cluster::object::among_strangers;
use aliquot_model::hardware::siblings;
use aliquot_model::{Device, Inventory, Memory, NodeAccount, Request, Uid};
use aliquot_placement::room::{self, Group, Means, Member, Mover, Resident, Residents};
use aliquot_placement::{Change, Placer};

use crate::node_filters::{FailedFilter, Nodes, PlannedNode};
use crate::output::Remedy;
use crate::planner::{Attempt, Planner, Settled, resident};
use crate::workload::Workload;

/// How many of a rollout's old pods are tried.
const OLD_PODS: usize = 5;
const MOST_SHAPES: usize = 256;

/// Those that take nothing from the pod come first, and waiting comes last.
pub fn find<'a>(
    planner: &mut Planner<'a>,
    attempt: &Attempt<'a>,
    workloads: &'a [Arc<Workload>],
) -> Vec<Remedy> {
    let mut all = Vec::from_iter(rollout(planner, attempt, workloads));
    all.extend(uncordon(planner, attempt));
    all.extend(moves(planner, attempt));
    let is_open = |name: &str| {
        attempt.reaches(name) && planner.nodes.get(name).is_some_and(|it| attempt.is_open(it))
    };
    for aliquot_placement::Remedy { change, node } in
        aliquot_placement::remedies(attempt.request, planner.policy, &planner.cluster, is_open)
    {
        all.extend(spell(change, planner, attempt.workload).map(|change| Remedy { change, node }));
    }
    all.extend(of_nodes(planner, attempt));
    all
}

/// Says why waiting cannot help, if that is for the size or the kind of the cards.
pub fn beyond_any_card(planner: &Planner, request: &Request) -> Option<String> {
    request.asks.iter().find_map(|each| {
        let of_vendor = |it: &&Device| it.vendor == each.ask.vendor;
        let nodes = || planner.cluster.nodes().map(|(_, it)| it.devices().filter(of_vendor));
        let largest = nodes().flatten().map(|it| it.memory).max()?;
        let most = nodes().map(Iterator::count).max()?;
        let has_mig = nodes().flatten().any(|it| it.is_instance() || it.slicing.is_some());
        match each.ask.memory {
            Memory::Amount(memory) if memory > largest => Some(format!(
                "It asks for {memory} of one card, and the largest in the cluster has {largest}, so waiting cannot help. Spread the program over several cards, or add larger ones"
            )),
            _ if request.needs_mig(&each.ask) => (!has_mig).then(|| {
                "It asks for MIG, and no card has any instance or is cut on demand. An operator can give a card `mode: mig`".to_owned()
            }),
            _ => (each.ask.count as usize > most).then(|| {
                format!("It asks for {} cards of one node, and no node has more than {most}, so waiting cannot help", each.ask.count)
            }),
        }
    })
}

/// Whether `old` is a pod that the subject is to replace.
fn is_replaced(old: &Workload, subject: &Workload) -> bool {
    let is_older =
        |(old, new): (&(String, String), &(String, String))| old.0 == new.0 && old.1 != new.1;
    old.namespace == subject.namespace
        && !old.is_transient
        && old.deployment.as_ref().zip(subject.deployment.as_ref()).is_some_and(is_older)
}

/// A Deployment removes an old pod only once the new one is ready, so neither would ever move.
fn rollout<'a>(
    planner: &mut Planner<'a>,
    attempt: &Attempt<'a>,
    workloads: &'a [Arc<Workload>],
) -> Option<Remedy> {
    let Attempt { workload: subject, request, .. } = *attempt;
    let old = workloads.iter().enumerate().filter(|(_, it)| is_replaced(it, subject));
    let node = old.take(OLD_PODS).find_map(|(at, old)| {
        planner.remove(&resident(at));
        let again = planner.attempt(subject, request, None);
        let is_open = |name: &str| planner.nodes.get(name).is_some_and(|it| again.is_open(it));
        let found = Placer::new(request, planner.policy, &planner.cluster).best(is_open);
        planner.book_running(&resident(at), old);
        found.map(|it| it.node)
    })?;
    let (name, _) = subject.deployment.as_ref()?;
    let change = format!(
        "set maxSurge: 0 and maxUnavailable: 1 in the strategy of the Deployment {name}, so that an old pod goes before a new one comes"
    );
    Some(Remedy { change, node })
}

fn uncordon(planner: &Planner, attempt: &Attempt) -> Option<Remedy> {
    let mut placer = Placer::new(attempt.request, planner.policy, &planner.cluster);
    let mut open = planner
        .nodes
        .iter()
        .filter(|it| it.uncordoned.is_some() && attempt.reaches(&it.name) && attempt.is_open(it));
    open.find_map(|PlannedNode { name, inventory, uncordoned, .. }| {
        let (Inventory { devices }, offered) = (uncordoned.as_ref()?, inventory.as_ref().ok()?);
        let account = planner.cluster.node(name)?.with_inventory(Ok(uncordoned.clone()?))?;
        let assignment = placer.on(name, &account)?.assignment;
        let is_needed = |it: &&Device| {
            assignment.containers.values().flatten().any(|grant| grant.id == it.id)
                && offered.device(&it.id) != Some(it)
        };
        let cards = devices.iter().filter(is_needed).map(|it| siblings::name(it, devices.iter()));
        let commands: Vec<_> =
            cards.map(|card| format!("`aliquot uncordon {name} {card}`")).collect();
        Some(Remedy {
            change: format!("have an operator lift a cordon, with {}", commands.join(" and ")),
            node: name.clone(),
        })
    })
}

/// With one pod of each shape that has come up.
struct Movers<'a, 'b>(&'b Settled<'a>, &'b Nodes, RefCell<Vec<&'a Workload>>);

impl Residents for Movers<'_, '_> {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        self.0.resident(uid)
    }

    fn mover(&self, pod: &Uid) -> Option<Mover<'_>> {
        let workload =
            self.0.workload(pod).filter(|it| it.claimed.gang.is_none() && !it.is_transient)?;
        let (request, mut shapes) = (workload.request.as_ref().ok()?, self.2.borrow_mut());
        let is_alike =
            |other: &&Workload| {
                other.request.as_ref().is_ok_and(|it| {
                    it.asks == request.asks && it.constraints == request.constraints
                }) && !request.constraints.apart
                    && other.needs == workload.needs
            };
        let alike = shapes.iter().copied().find(is_alike);
        if alike.is_none() && shapes.len() < MOST_SHAPES {
            shapes.push(workload);
        }
        let shape = std::ptr::from_ref(alike.unwrap_or(workload)).addr();
        Some(Mover { request, shape, is_tied: workload.is_tied? })
    }

    fn may_move(&self, pod: &Uid, node: &str) -> bool {
        let both = self.0.workload(pod).zip(self.1.get(node));
        both.is_some_and(|(it, host)| {
            host.blocked.is_none() && host.mismatches(&it.needs).next().is_none()
        })
    }
}

fn moves(planner: &mut Planner, attempt: &Attempt) -> Option<Remedy> {
    let Planner { nodes, cluster, settled, policy, .. } = planner;
    let (uid, is_solitary) = (&Uid("subject".into()), attempt.workload.is_solitary);
    let is_open = |_, name: &str, _: &NodeAccount| {
        attempt.only.is_none() && nodes.get(name).is_some_and(|it| attempt.may_open(it))
    };
    let group = Group {
        members: vec![Member { uid, request: attempt.request, shape: 0, is_solitary }],
        priority: attempt.workload.standing.priority,
        policy: *policy,
        is_open: &is_open,
        nodes: None,
        counts_host: true,
        anchors: Vec::new(),
        domains: &|_| Vec::new(),
    };
    let room =
        room::find(cluster, &group, &Movers(settled, nodes, RefCell::default()), Means::Move)
            .ok()?;
    let pods = names(
        &Vec::from_iter(room.moves.into_iter().map(|(pod, _)| pod)),
        planner,
        attempt.workload,
    )?;
    let change =
        format!("have an operator move {pods} to other cards, with `aliquot defrag --apply`");
    Some(Remedy { change, node: room.seats.into_iter().next()?.placement.node })
}

/// `None` if there are none.
fn names(pods: &[Uid], planner: &Planner, subject: &Workload) -> Option<String> {
    let name = |uid| {
        let (namespace, name) = match planner.settled.workload(uid) {
            Some(it) => (&*it.namespace, format!("{}/{}", it.namespace, it.name)),
            None => crate::claims::of_holder(uid).map(|(namespace, name)| {
                (namespace, format!("all pods of the claim {namespace}/{name}"))
            })?,
        };
        (planner.names_pods || namespace == subject.namespace).then_some(name)
    };
    among_strangers(pods.iter().filter_map(name), pods.len())
}

fn spell(change: Change, planner: &Planner, subject: &Workload) -> Option<String> {
    Some(match change {
        Change::Less { container, cards, memory, compute } => {
            let cards =
                cards.map(|count| format!("{count} card{}", if count == 1 { "" } else { "s" }));
            let compute = compute.map(|it| format!("{it} of the compute"));
            let amounts: Vec<_> =
                [cards, memory.map(|it| it.to_string()), compute].into_iter().flatten().collect();
            format!("ask for at most {} in container {container}", amounts.join(" and "))
        }
        Change::Forgo(annotation) => format!("do without {annotation}"),
        Change::TakeInstance => {
            "take a whole MIG instance, with the annotation nvidia.com/vgpu-mode: mig".to_owned()
        }
        Change::MoreQuota => "raise the namespace's quota".to_owned(),
        Change::Outlast(pods) => {
            let mut all = pods.iter().filter_map(|uid| planner.settled.workload(uid));
            let waits_for_it = all.any(|it| is_replaced(it, subject));
            format!("wait for {} to end", names(&pods, planner, subject).filter(|_| !waits_for_it)?)
        }
    })
}

/// For the nodes whose cards have room, and that one other thing keeps it from.
fn of_nodes(planner: &Planner, attempt: &Attempt) -> Vec<Remedy> {
    let mut placer = Placer::new(attempt.request, planner.policy, &planner.cluster);
    let mut best = BTreeMap::<FailedFilter, &PlannedNode>::new();
    for host in
        planner.nodes.iter().filter(|it| attempt.reaches(&it.name) && attempt.blocked(it).is_none())
    {
        let failed_filters: Vec<_> = attempt.failed_filters(host).collect();
        let (&[failed_filter], Some(account)) =
            (&failed_filters[..], planner.cluster.node(&host.name))
        else {
            continue;
        };
        let free = |host: &PlannedNode| match failed_filter {
            FailedFilter::Insufficient(resource) => host.free.get(resource).copied(),
            _ => None,
        };
        if best.get(&failed_filter).is_none_or(|other| free(host) > free(other))
            && placer.fits(account)
        {
            best.insert(failed_filter, host);
        }
    }
    let remedy = |(failed_filter, host): (FailedFilter, &PlannedNode)| {
        let change = match failed_filter {
            FailedFilter::Taint("node.kubernetes.io/unschedulable") => {
                "uncordon the node".to_owned()
            }
            // These tell of a node that is sick or going.
            FailedFilter::Taint(key)
                if key.starts_with("node.kubernetes.io/") || key.starts_with("ToBeDeleted") =>
            {
                return None;
            }
            FailedFilter::Taint(key) => format!("tolerate the taint {key}"),
            FailedFilter::Selector => "widen its node selector or affinity".to_owned(),
            FailedFilter::Port(number) => format!("use another host port than {number}"),
            FailedFilter::Insufficient("pods") | FailedFilter::Repelled => return None,
            FailedFilter::Insufficient(resource) => {
                match (resource, host.free.get(resource).copied().unwrap_or(0)) {
                    ("cpu", free) => format!("request at most {free}m of CPU in all"),
                    ("memory", _) => format!(
                        "request at most {}Mi of host memory in all",
                        host.free_host().memory.0
                    ),
                    (_, free) => format!("request at most {} of {resource}", free / 1000),
                }
            }
            FailedFilter::Neighbours(rule) => format!("relax its {rule}"),
        };
        Some(Remedy { change, node: host.name.clone() })
    };
    best.into_iter().filter_map(remedy).collect()
}
