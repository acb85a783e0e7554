//! The compute units of a container that has part of an AMD card. The limits files of the node's
//! containers are the only record of who has which.

use std::collections::BTreeMap;

use aliquot_cluster::pod_spec;
use aliquot_devices::scan::Gpu;
use aliquot_model::hardware::compute_units::Units;
use aliquot_model::request::ask::stages;
use aliquot_model::{Compute, Vendor};
use aliquot_usage::Limits;
use k8s_openapi::api::core::v1::Pod;

use crate::container::token::Token;
use crate::kubelet::checkpoint::Entry;
use crate::node_pods::NodePods;

pub fn units(
    entry: &Entry,
    gpu: &Gpu,
    share: Compute,
    NodePods { pods, checkpoint, claims, .. }: &NodePods,
    given: &BTreeMap<Token, Limits>,
    terminating: &[Limits],
) -> Option<String> {
    let layout = gpu.compute_units.filter(|_| share < Compute::WHOLE)?;
    let of_claims = claims.iter().filter_map(|(token, _)| given.get(token));
    let (mut taken, mut borrowable) =
        (all_held(terminating.iter().chain(of_claims), gpu), Units::default());
    for (other, limits) in checkpoint.own.iter().filter_map(|it| Some((it, given.get(&it.token)?)))
    {
        let Some((pod, text)) = pods.get(&other.pod).zip(held(limits, gpu)) else { continue };
        if other.token == entry.token {
            return Some(text.clone());
        }
        let is_apart =
            other.pod == entry.pod && !run_together(pod, &other.container, &entry.container);
        if is_apart { &mut borrowable } else { &mut taken }.0.extend(Units::read(text).0);
    }
    Some(layout.choose(share, &taken, &borrowable).to_string())
}

/// `earlier` are the claim's own limits, and `others` those of the node's other claims and containers.
pub fn of_claim(
    gpu: &Gpu,
    share: Compute,
    earlier: Option<&Limits>,
    others: &[Limits],
) -> Option<String> {
    let fresh = gpu.compute_units?.choose(share, &all_held(others, gpu), &Units::default());
    Some(earlier.and_then(|limits| held(limits, gpu)).cloned().unwrap_or(fresh.to_string()))
}

fn all_held<'a>(all: impl IntoIterator<Item = &'a Limits>, gpu: &Gpu) -> Units {
    Units(all.into_iter().filter_map(|it| held(it, gpu)).flat_map(|it| Units::read(it).0).collect())
}

fn held<'a>(limits: &'a Limits, gpu: &Gpu) -> Option<&'a String> {
    limits.cards.iter().find(|card| card.id == gpu.device.id.0)?.compute_units.as_ref()
}

fn run_together(pod: &Pod, one: &str, other: &str) -> bool {
    let members = || pod.spec.iter().flat_map(pod_spec::members);
    let span = |name: &str| {
        members().zip(stages(members().map(|it| it.role))).find(|(it, _)| it.container.name == name)
    };
    span(one)
        .zip(span(other))
        .is_none_or(|((_, one), (_, other))| one.start < other.end && other.start < one.end)
}

/// `gpus` are in the order of the limits, which need not be ROCm's.
pub fn variable(limits: &Limits, gpus: &[&Gpu]) -> Option<String> {
    let mut cards: Vec<_> = gpus.iter().zip(&limits.cards).collect();
    cards.retain(|(gpu, _)| gpu.device.vendor == Vendor::Amd);
    cards.sort_by_key(|(gpu, _)| gpu.compute_units.map(|layout| layout.order));
    let sets = cards
        .iter()
        .enumerate()
        .filter_map(|(at, (_, card))| Some(format!("{at}:{}", card.compute_units.as_ref()?)));
    let sets = sets.collect::<Vec<_>>().join(";");
    (!sets.is_empty()).then(|| format!("HSA_CU_MASK={sets}"))
}
