//! Finds what is missing from an install, or stands in its way.

mod evidence;
mod install;
mod nodes;
pub mod notes;
pub mod other_stacks;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::object::abridged;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::{Check, Enforcer, Finding, Problem, Severity};
pub use evidence::Evidence;
use notes::{Case, Located, Notes};
use serde::Serialize;

use crate::fleet::Fleet;
use crate::overview::Overview;
use crate::stranded::Stranded;

/// Its JSON is a contract with users' programs.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    /// The problems first.
    pub findings: Vec<Located>,
    /// What could not be looked at, and why.
    pub unchecked: Vec<String>,
    pub shares: Vec<Shares>,
}

/// The running containers that are held to their shares in one way.
#[derive(Debug, Serialize)]
pub struct Shares {
    #[serde(rename = "heldBy")]
    pub held_by: Vec<Enforcer>,
    pub containers: usize,
    pub nodes: Vec<String>,
}

fn shares(evidence: &Evidence) -> Vec<Shares> {
    let mut all = BTreeMap::<_, (usize, BTreeSet<_>)>::new();
    for (node, status) in
        evidence.statuses.iter().filter_map(|(node, it)| Some((node, it.as_ref().ok()?)))
    {
        for held_by in status.held_by.values().flat_map(BTreeMap::values) {
            let (containers, nodes) = all.entry(held_by.clone()).or_default();
            *containers += 1;
            nodes.insert(node.to_string());
        }
    }
    let shares = |(held_by, (containers, nodes))| Shares {
        held_by,
        containers,
        nodes: Vec::from_iter(nodes),
    };
    all.into_iter().map(shares).collect()
}

impl Diagnosis {
    pub fn of_host(mut findings: Vec<Finding>) -> Self {
        findings.sort();
        findings.dedup();
        let findings = findings.into_iter().map(|finding| Located { finding, nodes: Vec::new() });
        Self { findings: findings.collect(), ..Self::default() }
    }

    /// For someone who may see only one namespace.
    pub fn of_tenant(fleet: &Fleet) -> Self {
        let findings = tenant::check(fleet)
            .findings
            .into_iter()
            .map(|(finding, nodes)| Located { finding, nodes });
        let rest = "the install and the nodes' drivers: that takes leave to list the pods of every namespace";
        let unchecked = fleet.warnings.iter().cloned().chain([rest.to_owned()]).collect();
        Self { findings: findings.collect(), unchecked, shares: Vec::new() }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|it| it.finding.severity == severity).count()
    }
}

pub fn diagnose(snapshot: &Snapshot, rules: &Rules, evidence: &Evidence) -> Diagnosis {
    let has_pods =
        snapshot.component("scheduler").chain(snapshot.component("agent")).next().is_some();
    let is_installed = has_pods || evidence.own_webhook().is_some();
    let (case, mut notes) = (Case { snapshot, rules, evidence, is_installed }, Notes::default());
    for check in [install::check, nodes::check, other_stacks::check] {
        check(&case, &mut notes);
    }
    let stranded = Overview::new(snapshot, &rules.dialects).stranded;
    if let Some(Problem { cause, remedy }) = Stranded::problem(&stranded, 3) {
        notes.add(Check::Stranded.warning(cause, remedy.unwrap_or_default()));
    }
    let findings = notes.findings.into_iter().map(|(finding, nodes)| Located { finding, nodes });
    let unchecked =
        notes.unchecked.into_iter().map(|(what, (cause, nodes))| match nodes.is_empty() {
            true => format!("{what}: {cause}"),
            false => format!("{what} of {}: {cause}", abridged(&nodes, 3)),
        });
    Diagnosis {
        findings: findings.collect(),
        unchecked: unchecked.collect(),
        shares: shares(evidence),
    }
}
