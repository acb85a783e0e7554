//! What each check is given, and where it notes what it finds.

use std::collections::BTreeMap;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::Finding;
use serde::Serialize;

use super::evidence::Evidence;

#[derive(Debug, Serialize)]
pub struct Located {
    #[serde(flatten)]
    pub finding: Finding,
    /// Empty for what concerns the whole cluster.
    pub nodes: Vec<String>,
}

/// A hundred nodes with one fault are one finding.
#[derive(Default)]
pub struct Notes {
    pub findings: BTreeMap<Finding, Vec<String>>,
    pub unchecked: BTreeMap<String, (String, Vec<String>)>,
}

impl Notes {
    pub fn add(&mut self, finding: Finding) {
        self.findings.entry(finding).or_default();
    }

    pub fn add_on(&mut self, node: &str, finding: Finding) {
        let nodes = self.findings.entry(finding).or_default();
        if nodes.last().is_none_or(|last| last != node) {
            nodes.push(node.to_owned());
        }
    }

    /// The first node's cause stands for all.
    pub fn skip(&mut self, what: &str, node: Option<&str>, cause: &str) {
        let entry = self.unchecked.entry(what.to_owned()).or_insert((cause.to_owned(), Vec::new()));
        entry.1.extend(node.map(String::from));
    }
}

pub struct Case<'a> {
    pub snapshot: &'a Snapshot,
    pub rules: &'a Rules,
    pub evidence: &'a Evidence,
    pub is_installed: bool,
}
