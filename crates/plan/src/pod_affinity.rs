//! Stands in for kube-scheduler's checks on other pods: affinity, anti-affinity and spread.

use std::collections::{BTreeMap, HashMap, HashSet};

use aliquot_cluster::pod_spec::{self, PodTerm};
use k8s_openapi::api::core::v1::{PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};

use crate::node_filters::{FailedFilter, Needs, PlannedNode};
use crate::yaml::Flaw;

type Labels = BTreeMap<String, String>;

/// Some pods, told by their labels and namespaces.
#[derive(Debug)]
struct Crowd {
    /// `None` selects no pod.
    selector: Option<Selector>,
    namespaces: Vec<String>,
    /// A namespace is taken to have only the label with its name.
    namespace_selector: Option<Selector>,
    /// Equal for equal crowds.
    key: String,
}

impl Crowd {
    fn has(&self, pod: &PodAffinity) -> bool {
        let own_label =
            || [("kubernetes.io/metadata.name".to_owned(), pod.namespace.clone())].into();
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
            && (self.namespaces.contains(&pod.namespace)
                || self.namespace_selector.as_ref().is_some_and(|it| it.matches(&own_label())))
    }
}

#[derive(Debug)]
pub enum Demand {
    Near,
    Away,
    /// The weight is negative for anti-affinity.
    Rather(i64),
    Spread(Box<TopologySpreadConstraint>),
}

#[derive(Debug)]
struct Rule {
    crowd: Crowd,
    topology_key: String,
    demand: Demand,
}

/// What other pods can know of a pod, and what it asks of them.
#[derive(Debug)]
pub struct PodAffinity {
    namespace: String,
    labels: Labels,
    rules: Vec<Rule>,
}

impl PodAffinity {
    /// A flaw's path starts inside the spec.
    pub fn of(namespace: &str, labels: Labels, spec: &PodSpec) -> Result<Self, Flaw> {
        let parse = |path, selector: &Option<LabelSelector>| {
            let parsed = selector.clone().map(Selector::try_from).transpose();
            parsed.map_err(|error| Flaw::new(path, error))
        };
        let own = |keys: &Option<Vec<String>>, make: fn(String, String) -> Expression| {
            let known = keys.iter().flatten().filter_map(|key| labels.get_key_value(key));
            known.map(|(key, value)| make(key.clone(), value.clone())).collect::<Vec<_>>()
        };
        let crowd = |mut selector: Option<Selector>,
                     more: Vec<_>,
                     mut namespaces: Vec<_>,
                     namespace_selector: Option<_>| {
            if let Some(selector) = &mut selector {
                selector.extend(more);
            }
            if namespaces.is_empty() && namespace_selector.is_none() {
                namespaces.push(namespace.to_owned());
            }
            let key = format!("{selector:?} {namespaces:?} {namespace_selector:?}");
            Crowd { selector, namespaces, namespace_selector, key }
        };

        let mut rules = Vec::new();
        for PodTerm { term, repels, weight } in pod_spec::pod_terms(spec) {
            let demand = match weight.map(i64::from) {
                Some(weight) => Demand::Rather(if repels { -weight } else { weight }),
                None if repels => Demand::Away,
                None => Demand::Near,
            };
            let more = [
                own(&term.match_label_keys, Expression::Equal),
                own(&term.mismatch_label_keys, Expression::NotEqual),
            ];
            let (selector, namespaces) =
                (parse("affinity", &term.label_selector)?, term.namespaces.clone());
            let crowd = crowd(
                selector,
                more.concat(),
                namespaces.unwrap_or_default(),
                parse("affinity", &term.namespace_selector)?,
            );
            rules.push(Rule { crowd, topology_key: term.topology_key.clone(), demand });
        }
        for spread in spec.topology_spread_constraints.iter().flatten() {
            let selector = parse("topologySpreadConstraints", &spread.label_selector)?;
            let crowd =
                crowd(selector, own(&spread.match_label_keys, Expression::Equal), Vec::new(), None);
            let (topology_key, demand) =
                (spread.topology_key.clone(), Demand::Spread(spread.clone().into()));
            rules.push(Rule { crowd, topology_key, demand });
        }
        Ok(Self { namespace: namespace.to_owned(), labels, rules })
    }
}

/// The pods of one crowd on each node, as of so many placements.
#[derive(Default)]
struct Tally {
    counted: usize,
    on_node: HashMap<String, i64>,
}

/// The pods placed so far.
#[derive(Default)]
pub struct PlacedPods<'a> {
    /// One that was taken away again is `None`.
    placed: Vec<Option<(&'a PodAffinity, String)>>,
    tallies: HashMap<&'a str, Tally>,
    /// Each required anti-affinity of a placed pod, and the domains where it holds.
    wards: BTreeMap<(&'a str, &'a str), (&'a Rule, HashSet<String>)>,
}

/// One rule of a pod, with the size of its crowd in each domain.
pub struct DomainCounts<'a> {
    pub demand: &'a Demand,
    pub topology_key: &'a str,
    counts: HashMap<String, i64>,
    least: i64,
    has_itself: bool,
}

/// How the pods placed so far bear on the next.
pub struct AffinityCheck<'a> {
    pub censuses: Vec<DomainCounts<'a>>,
    /// By topology key.
    warded: Vec<(&'a str, HashSet<String>)>,
}

impl<'a> PlacedPods<'a> {
    /// Returns the number by which to remove it.
    pub fn add(&mut self, pod: &'a PodAffinity, host: &PlannedNode) -> usize {
        self.placed.push(Some((pod, host.name.clone())));
        self.ward(pod, host);
        self.placed.len() - 1
    }

    pub fn remove(&mut self, number: usize, nodes: &BTreeMap<String, PlannedNode>) {
        let Some((pod, _)) = self.placed.get_mut(number).and_then(Option::take) else { return };
        self.tallies.clear();
        if pod.rules.iter().any(|rule| matches!(rule.demand, Demand::Away)) {
            self.wards.clear();
            for (pod, node) in self.placed.clone().into_iter().flatten() {
                nodes.get(&node).into_iter().for_each(|host| self.ward(pod, host));
            }
        }
    }

    fn ward(&mut self, pod: &'a PodAffinity, host: &PlannedNode) {
        for rule in pod.rules.iter().filter(|rule| matches!(rule.demand, Demand::Away)) {
            let ward = self.wards.entry((&rule.crowd.key, &rule.topology_key));
            ward.or_insert((rule, HashSet::new()))
                .1
                .extend(host.labels.get(&rule.topology_key).cloned());
        }
    }

    pub fn affinity(
        &mut self,
        pod: &'a PodAffinity,
        needs: &Needs,
        nodes: &BTreeMap<String, PlannedNode>,
    ) -> AffinityCheck<'a> {
        let censuses =
            pod.rules.iter().map(|rule| self.domain_counts(rule, pod, needs, nodes)).collect();
        let against = self.wards.values().filter(|(rule, _)| rule.crowd.has(pod));
        let warded = against.map(|(rule, domains)| (rule.topology_key.as_str(), domains.clone()));
        AffinityCheck { censuses, warded: warded.collect() }
    }

    fn domain_counts(
        &mut self,
        rule: &'a Rule,
        pod: &PodAffinity,
        needs: &Needs,
        nodes: &BTreeMap<String, PlannedNode>,
    ) -> DomainCounts<'a> {
        let Rule { crowd, topology_key, demand } = rule;
        let tally = self.tallies.entry(&crowd.key).or_default();
        for (_, node) in
            self.placed[tally.counted..].iter().flatten().filter(|(other, _)| crowd.has(other))
        {
            *tally.on_node.entry(node.clone()).or_default() += 1;
        }
        tally.counted = self.placed.len();

        let spread = if let Demand::Spread(spread) = demand { Some(spread) } else { None };
        let takes_part = |host: &&PlannedNode| {
            spread.is_none_or(|it| {
                (it.node_affinity_policy.as_deref() == Some("Ignore") || host.is_selected(needs))
                    && (it.node_taints_policy.as_deref() != Some("Honor")
                        || host.repelling(needs).next().is_none())
            })
        };
        let mut counts = HashMap::<String, i64>::new();
        for host in nodes.values().filter(takes_part) {
            if let Some(domain) = host.labels.get(topology_key) {
                *counts.entry(domain.clone()).or_default() +=
                    tally.on_node.get(&host.name).unwrap_or(&0);
            }
        }
        let min_domains = spread.and_then(|it| usize::try_from(it.min_domains?).ok()).unwrap_or(1);
        let least =
            counts.values().min().filter(|_| counts.len() >= min_domains).map_or(0, |it| *it);
        // The first pod of a crowd that wants to be together has nobody to be near.
        let is_first = || counts.values().all(|count| *count == 0);
        let has_itself = crowd.has(pod) && (spread.is_some() || is_first());
        DomainCounts { demand, topology_key, counts, least, has_itself }
    }
}

impl DomainCounts<'_> {
    /// `None` for a node that lacks the topology key.
    pub fn around(&self, host: &PlannedNode) -> Option<i64> {
        host.labels.get(self.topology_key).map(|domain| self.counts.get(domain).map_or(0, |it| *it))
    }

    fn failed_filter(&self, host: &PlannedNode) -> Option<FailedFilter<'static>> {
        let count = self.around(host);
        let (is_met, name) = match self.demand {
            Demand::Near => {
                (count.is_some_and(|count| count > 0 || self.has_itself), "pod affinity")
            }
            Demand::Away => (count.is_none_or(|count| count == 0), "pod anti-affinity"),
            Demand::Spread(it) if !pod_spec::is_soft(it) => {
                let skew = count.map(|count| count + i64::from(self.has_itself) - self.least);
                (skew.is_some_and(|skew| skew <= it.max_skew.into()), "topology spread")
            }
            Demand::Spread(_) | Demand::Rather(_) => return None,
        };
        (!is_met).then_some(FailedFilter::Neighbours(name))
    }
}

impl AffinityCheck<'_> {
    pub fn is_indifferent(&self) -> bool {
        self.censuses.is_empty() && self.warded.is_empty()
    }

    pub fn failed_filter(&self, host: &PlannedNode) -> Option<FailedFilter<'static>> {
        let is_warded = |(key, domains): &(&str, HashSet<String>)| {
            host.labels.get(*key).is_some_and(|domain| domains.contains(domain))
        };
        let own = self.censuses.iter().find_map(|domain_counts| domain_counts.failed_filter(host));
        own.or_else(|| self.warded.iter().any(is_warded).then_some(FailedFilter::Repelled))
    }
}
