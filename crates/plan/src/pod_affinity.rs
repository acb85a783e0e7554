//! What a pod asks of other pods: affinity, anti-affinity and spread.

use std::collections::BTreeMap;

use aliquot_cluster::node_selection::NodeSelection;
use aliquot_cluster::pod_spec::{self, PodTerm};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use kube::core::{Expression, Selector, SelectorExt};

use crate::yaml::Flaw;

pub type Labels = BTreeMap<String, String>;

/// The labels of the Namespaces that are known. Any other has only the one with its name.
pub type Namespaces = BTreeMap<String, Labels>;

/// Some pods, told by their labels and namespaces.
#[derive(Clone, Debug)]
pub struct Crowd {
    /// `None` selects no pod.
    selector: Option<Selector>,
    /// Labels that each of them has, by which they are found quickly.
    pub anchors: Labels,
    namespaces: Vec<String>,
    namespace_selector: Option<Selector>,
}

impl Crowd {
    pub fn has(&self, pod: &PodAffinity, namespaces: &Namespaces) -> bool {
        let is_of_namespace = |selector: &Selector| {
            let mut labels = namespaces.get(&pod.namespace).cloned().unwrap_or_default();
            labels.insert("kubernetes.io/metadata.name".to_owned(), pod.namespace.clone());
            selector.matches(&labels)
        };
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
            && (self.namespaces.contains(&pod.namespace)
                || self.namespace_selector.as_ref().is_some_and(is_of_namespace))
    }
}

#[derive(Clone, Debug)]
pub struct Spread {
    pub is_soft: bool,
    pub max_skew: i32,
    pub min_domains: usize,
    pub honours_affinity: bool,
    pub honours_taints: bool,
    /// A node takes part only if it has the keys of all the pod's spreads that are as soft.
    pub keys: Vec<String>,
    /// Equal where the same nodes take part.
    pub scope: String,
}

#[derive(Clone, Debug)]
pub enum Demand {
    Near,
    Away,
    /// The weight is negative for anti-affinity.
    Rather(i64),
    Spread(Spread),
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// It is about the pods that are in all of them.
    pub crowds: Vec<Crowd>,
    pub topology_key: String,
    pub demand: Demand,
    /// Equal for equal rules.
    pub key: String,
}

impl Rule {
    fn new(crowds: Vec<Crowd>, topology_key: &str, demand: Demand) -> Self {
        let key = format!("{crowds:?} {topology_key:?} {demand:?}");
        Self { crowds, topology_key: topology_key.to_owned(), demand, key }
    }

    pub fn is_about(&self, pod: &PodAffinity, namespaces: &Namespaces) -> bool {
        self.crowds.iter().all(|it| it.has(pod, namespaces))
    }

    /// As in kube-scheduler, a spread counts no pod that is on its way out, and none at all by an empty selector.
    pub fn counts(&self, pod: &PodAffinity, namespaces: &Namespaces) -> bool {
        let is_empty = |it: &Crowd| it.selector.as_ref().is_some_and(Selector::selects_all);
        let is_left_out = || pod.is_leaving || self.crowds.iter().any(is_empty);
        !(matches!(self.demand, Demand::Spread(_)) && is_left_out())
            && self.is_about(pod, namespaces)
    }

    pub fn anchors(&self) -> impl Iterator<Item = (&str, &str)> {
        self.crowds.iter().flat_map(|it| &it.anchors).map(|(key, value)| (&**key, &**value))
    }
}

/// What other pods can know of a pod, and what it asks of them.
#[derive(Clone, Debug)]
pub struct PodAffinity {
    namespace: String,
    labels: Labels,
    is_leaving: bool,
    pub rules: Vec<Rule>,
}

impl PodAffinity {
    /// A flaw's path starts inside the spec.
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Self, Flaw> {
        let mut pod = Self {
            namespace: aliquot_cluster::object::namespace(metadata),
            labels: metadata.labels.clone().unwrap_or_default(),
            is_leaving: metadata.deletion_timestamp.is_some(),
            rules: Vec::new(),
        };
        let crowd = |it: PodTerm| {
            let term = it.term;
            let crowd = pod
                .crowd(&term.label_selector, [&term.match_label_keys, &term.mismatch_label_keys]);
            let mut crowd = crowd.map_err(|flaw| flaw.inside("affinity"))?;
            crowd.namespace_selector =
                parse(&term.namespace_selector).map_err(|flaw| flaw.inside("affinity"))?;
            let named = term.namespaces.clone().unwrap_or_default();
            if !named.is_empty() || crowd.namespace_selector.is_some() {
                crowd.namespaces = named;
            }
            let demand = match it.weight.map(i64::from) {
                Some(weight) => Demand::Rather(if it.repels { -weight } else { weight }),
                None if it.repels => Demand::Away,
                None => Demand::Near,
            };
            Ok((crowd, term.topology_key.clone(), demand))
        };
        let terms: Vec<_> = pod_spec::pod_terms(spec).map(crowd).collect::<Result<_, Flaw>>()?;
        // One pod must meet all the terms of an affinity.
        let near = terms
            .iter()
            .filter(|it| matches!(it.2, Demand::Near))
            .map(|it| it.0.clone())
            .collect_vec();
        let mut rules = Vec::new();
        for (crowd, key, demand) in terms {
            let crowds = if matches!(demand, Demand::Near) { near.clone() } else { vec![crowd] };
            rules.push(Rule::new(crowds, &key, demand));
        }
        for it in spec.topology_spread_constraints.iter().flatten() {
            let crowd = pod.crowd(&it.label_selector, [&it.match_label_keys, &None]);
            let crowd = crowd.map_err(|flaw| flaw.inside("topologySpreadConstraints"))?;
            rules.push(Rule::new(
                vec![crowd],
                &it.topology_key,
                Demand::Spread(Spread::of(it, spec)),
            ));
        }
        pod.rules = rules;
        Ok(pod)
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (&**key, &**value))
    }

    /// Those of its own namespace that have its values for the keys that are `alike`, and others for the `unlike`.
    fn crowd(
        &self,
        written: &Option<LabelSelector>,
        [alike, unlike]: [&Option<Vec<String>>; 2],
    ) -> Result<Crowd, Flaw> {
        let own = |keys: &Option<Vec<String>>| -> Labels {
            let known = keys.iter().flatten().filter_map(|key| self.labels.get_key_value(key));
            known.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        let mut selector = parse(written)?;
        if let Some(selector) = &mut selector {
            selector
                .extend(own(alike).into_iter().map(|(key, value)| Expression::Equal(key, value)));
            selector.extend(
                own(unlike).into_iter().map(|(key, value)| Expression::NotEqual(key, value)),
            );
        }
        let written = written.clone().unwrap_or_default();
        let single =
            written.match_expressions.into_iter().flatten().filter(|it| it.operator == "In");
        let single =
            single.filter_map(|it| Some((it.key, it.values?.into_iter().exactly_one().ok()?)));
        let anchors = written.match_labels.into_iter().flatten().chain(single).collect();
        Ok(Crowd {
            selector,
            anchors,
            namespaces: vec![self.namespace.clone()],
            namespace_selector: None,
        })
    }
}

fn parse(selector: &Option<LabelSelector>) -> Result<Option<Selector>, Flaw> {
    selector.clone().map(Selector::try_from).transpose().map_err(|error| Flaw::new("", error))
}

impl Spread {
    fn of(own: &TopologySpreadConstraint, spec: &PodSpec) -> Self {
        let is_soft = pod_spec::is_soft(own);
        let peers = spec
            .topology_spread_constraints
            .iter()
            .flatten()
            .filter(|it| pod_spec::is_soft(it) == is_soft);
        let keys = peers.map(|it| it.topology_key.clone()).collect();
        let honours_affinity = own.node_affinity_policy.as_deref() != Some("Ignore");
        let honours_taints = own.node_taints_policy.as_deref() == Some("Honor");
        let scope =
            (&own.topology_key, &keys, honours_affinity, honours_taints, NodeSelection::of(spec));
        Self {
            is_soft,
            max_skew: own.max_skew,
            min_domains: own.min_domains.and_then(|it| it.try_into().ok()).unwrap_or(1),
            honours_affinity,
            honours_taints,
            scope: format!("{scope:?}"),
            keys,
        }
    }
}
