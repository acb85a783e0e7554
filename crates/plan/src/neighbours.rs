//! Stands in for kube-scheduler's checks on other pods. Each count is kept, and brought up to date
//! from the pods that have come since, so a pod's turn takes no longer in a larger fleet.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use itertools::Itertools;

use crate::node_filters::{FailedFilter, Needs, Nodes};
use crate::pod_affinity::{Demand, Namespaces, PodAffinity, Rule, Spread};

type Label<'a> = (&'a str, &'a str);

/// The values that nodes have for one topology key, as numbers.
struct Domains {
    /// By the node's number.
    of: Vec<Option<usize>>,
    count: usize,
    /// By the same, the last node that follows it with no other domain between.
    run_ends: Vec<usize>,
}

/// The nodes that a spread is over.
struct Scope {
    has: Vec<bool>,
    domain_count: usize,
}

/// The pods that one rule is about.
#[derive(Clone, Default)]
struct Census {
    /// How many of the placed pods it has seen.
    seen: usize,
    /// By domain, where there are any.
    counts: HashMap<usize, i64>,
    /// How many domains have each count.
    sizes: BTreeMap<i64, usize>,
}

impl Census {
    fn add(&mut self, domain: usize) {
        let count = self.counts.entry(domain).or_default();
        if let Some(size) = self.sizes.remove(count).filter(|it| *it > 1) {
            self.sizes.insert(*count, size - 1);
        }
        *count += 1;
        *self.sizes.entry(*count).or_default() += 1;
    }
}

/// Where a placed pod's required anti-affinity holds.
#[derive(Clone)]
struct Ward<'a> {
    rule: &'a Rule,
    domains: Rc<Domains>,
    held: Rc<HashSet<usize>>,
}

/// The pods placed so far.
#[derive(Default)]
pub struct PlacedPods<'a> {
    namespaces: Namespaces,
    /// Each with its node's number. One that was taken away again is `None`.
    placed: Vec<Option<(&'a PodAffinity, usize)>>,
    /// The positions in `placed`, as far as `indexed`.
    by_label: HashMap<Label<'a>, Vec<usize>>,
    indexed: usize,
    removals: usize,
    topologies: HashMap<&'a str, Rc<Domains>>,
    scopes: HashMap<&'a str, Rc<Scope>>,
    /// These two go by the rule's key.
    censuses: HashMap<&'a str, Rc<Census>>,
    wards: HashMap<&'a str, Ward<'a>>,
    /// Each ward is under one label that all whom it keeps off have, if there is one.
    wards_by_label: HashMap<Option<Label<'a>>, Vec<&'a str>>,
}

/// One rule of a pod, with the size of its crowd in each domain.
pub struct DomainCounts<'a> {
    pub rule: &'a Rule,
    domains: Rc<Domains>,
    census: Rc<Census>,
    least: i64,
    has_itself: bool,
}

/// How the pods placed so far bear on the next.
pub struct AffinityCheck<'a> {
    pub censuses: Vec<DomainCounts<'a>>,
    wards: Vec<Ward<'a>>,
    removals: usize,
}

/// While it stays the same, a node that one pod's neighbours rule out is ruled out for the next.
#[derive(Default, PartialEq, Eq)]
pub struct Strictness<'a>(Vec<(&'a str, i64, bool)>, usize);

impl<'a> PlacedPods<'a> {
    pub fn new(namespaces: Namespaces) -> Self {
        Self { namespaces, ..Self::default() }
    }

    /// Returns the number by which to remove it.
    pub fn add(&mut self, pod: &'a PodAffinity, node: usize, nodes: &Nodes) -> usize {
        self.placed.push(Some((pod, node)));
        self.ward(pod, node, nodes);
        self.placed.len() - 1
    }

    pub fn remove(&mut self, number: usize, nodes: &Nodes) {
        let Some((pod, _)) = self.placed.get_mut(number).and_then(Option::take) else { return };
        self.removals += 1;
        self.censuses.clear();
        if pod.rules.iter().any(|rule| matches!(rule.demand, Demand::Away)) {
            (self.wards, self.wards_by_label) = Default::default();
            for (pod, node) in self.placed.clone().into_iter().flatten() {
                self.ward(pod, node, nodes);
            }
        }
    }

    fn domains(&mut self, key: &'a str, nodes: &Nodes) -> Rc<Domains> {
        let number = || {
            let mut numbers = HashMap::new();
            let mut number = |value| {
                let next = numbers.len();
                *numbers.entry(value).or_insert(next)
            };
            let of: Vec<_> = nodes.iter().map(|it| it.label(key).map(&mut number)).collect();
            let mut run_ends = Vec::new();
            for run in of.chunk_by(PartialEq::eq) {
                let end = run_ends.len() + run.len();
                run_ends.resize(end, end - 1);
            }
            Rc::new(Domains { of, count: numbers.len(), run_ends })
        };
        self.topologies.entry(key).or_insert_with(number).clone()
    }

    fn scope(
        &mut self,
        spread: &'a Spread,
        domains: &Domains,
        needs: &Needs,
        nodes: &Nodes,
    ) -> Rc<Scope> {
        let find = || {
            let has = nodes.iter().map(|it| {
                spread.keys.iter().all(|key| it.label(key).is_some())
                    && (!spread.honours_affinity || it.is_selected(needs))
                    && (!spread.honours_taints || it.repelling(needs).next().is_none())
            });
            let has = has.collect_vec();
            let domain_count = domains.of.iter().zip(&has).filter(|it| *it.1).unique().count();
            Rc::new(Scope { has, domain_count })
        };
        self.scopes.entry(&spread.scope).or_insert_with(find).clone()
    }

    fn ward(&mut self, pod: &'a PodAffinity, node: usize, nodes: &Nodes) {
        for rule in pod.rules.iter().filter(|rule| matches!(rule.demand, Demand::Away)) {
            let (domains, by_label) =
                (self.domains(&rule.topology_key, nodes), &mut self.wards_by_label);
            let ward = self.wards.entry(&rule.key).or_insert_with(|| {
                let rarest =
                    rule.anchors().min_by_key(|it| by_label.get(&Some(*it)).map_or(0, Vec::len));
                by_label.entry(rarest).or_default().push(&rule.key);
                Ward { rule, domains, held: Rc::default() }
            });
            Rc::make_mut(&mut ward.held).extend(ward.domains.of[node]);
        }
    }

    pub fn affinity(
        &mut self,
        pod: &'a PodAffinity,
        needs: &Needs,
        nodes: &Nodes,
    ) -> AffinityCheck<'a> {
        let mut censuses =
            pod.rules.iter().map(|rule| self.domain_counts(rule, pod, needs, nodes)).collect_vec();
        // The first pod of a crowd that wants to be together has nobody to be near.
        let is_near = |it: &DomainCounts| matches!(it.rule.demand, Demand::Near);
        let is_first =
            censuses.iter().filter(|it| is_near(it)).all(|it| it.census.counts.is_empty());
        censuses.iter_mut().filter(|it| is_near(it)).for_each(|it| it.has_itself &= is_first);

        let keys =
            pod.labels().map(Some).chain([None]).filter_map(|it| self.wards_by_label.get(&it));
        let wards = keys.flatten().filter_map(|key| self.wards.get(key));
        let wards = wards.filter(|it| it.rule.is_about(pod, &self.namespaces)).cloned().collect();
        AffinityCheck { censuses, wards, removals: self.removals }
    }

    fn domain_counts(
        &mut self,
        rule: &'a Rule,
        pod: &PodAffinity,
        needs: &Needs,
        nodes: &Nodes,
    ) -> DomainCounts<'a> {
        for (at, placed) in self.placed.iter().enumerate().skip(self.indexed) {
            let labels = placed.iter().flat_map(|(pod, _)| pod.labels());
            labels.for_each(|it| self.by_label.entry(it).or_default().push(at));
        }
        self.indexed = self.placed.len();

        let domains = self.domains(&rule.topology_key, nodes);
        let spread = if let Demand::Spread(it) = &rule.demand { Some(it) } else { None };
        let scope = spread.map(|it| self.scope(it, &domains, needs, nodes));
        let shared = self.censuses.entry(&rule.key).or_default();
        let census = Rc::make_mut(shared);
        let with = |label| self.by_label.get(&label).map_or(&[][..], Vec::as_slice);
        let news = match rule.anchors().map(with).min_by_key(|it| it.len()) {
            Some(all) => all[all.partition_point(|at| *at < census.seen)..].to_vec(),
            None => (census.seen..self.placed.len()).collect(),
        };
        for (other, node) in news.into_iter().filter_map(|at| self.placed[at]) {
            if scope.as_ref().is_none_or(|it| it.has[node]) && rule.counts(other, &self.namespaces)
            {
                domains.of[node].into_iter().for_each(|it| census.add(it));
            }
        }
        census.seen = self.placed.len();

        let is_everywhere = spread.zip(scope).is_some_and(|(spread, scope)| {
            census.counts.len() >= scope.domain_count.max(spread.min_domains)
        });
        let least = census.sizes.keys().next().filter(|_| is_everywhere).map_or(0, |it| *it);
        let has_itself = rule.is_about(pod, &self.namespaces);
        DomainCounts { rule, domains, census: shared.clone(), least, has_itself }
    }
}

impl DomainCounts<'_> {
    /// `None` for a node that lacks the topology key.
    pub fn around(&self, node: usize) -> Option<i64> {
        self.domains.of[node].map(|domain| self.census.counts.get(&domain).map_or(0, |it| *it))
    }

    fn failed_filter(&self, node: usize) -> Option<FailedFilter<'static>> {
        let count = self.around(node);
        let (is_met, name) = match &self.rule.demand {
            Demand::Near => {
                (count.is_some_and(|count| count > 0 || self.has_itself), "pod affinity")
            }
            Demand::Away => (count.is_none_or(|count| count == 0), "pod anti-affinity"),
            Demand::Spread(it) if !it.is_soft => {
                let skew = count.map(|count| count + i64::from(self.has_itself) - self.least);
                (skew.is_some_and(|skew| skew <= it.max_skew.into()), "topology spread")
            }
            Demand::Spread(_) | Demand::Rather(_) => return None,
        };
        (!is_met).then_some(FailedFilter::Neighbours(name))
    }
}

impl<'a> AffinityCheck<'a> {
    pub fn is_indifferent(&self) -> bool {
        self.censuses.is_empty() && self.wards.is_empty()
    }

    pub fn failed_filter(&self, node: usize) -> Option<FailedFilter<'static>> {
        Some(self.obstacle(node)?.0)
    }

    /// The last node from this one on that is ruled out for the same cause. `None` if this one is not.
    pub fn rules_out_through(&self, node: usize) -> Option<usize> {
        Some(self.obstacle(node)?.1.run_ends[node])
    }

    fn obstacle(&self, node: usize) -> Option<(FailedFilter<'static>, &Domains)> {
        let is_warded =
            |it: &&Ward| it.domains.of[node].is_some_and(|domain| it.held.contains(&domain));
        let own = self.censuses.iter().find_map(|it| Some((it.failed_filter(node)?, &*it.domains)));
        own.or_else(|| Some((FailedFilter::Repelled, &*self.wards.iter().find(is_warded)?.domains)))
    }

    /// The rules that tell one node from the next. One that goes by zones changes its verdict too often to keep it.
    fn of_single_nodes(&self) -> impl Iterator<Item = &DomainCounts<'a>> {
        let is_fine = |it: &Domains| it.count * 16 > it.of.len();
        self.censuses
            .iter()
            .filter(move |it| is_fine(&it.domains) && !matches!(it.rule.demand, Demand::Near))
    }

    pub fn strictness(&self) -> Strictness<'a> {
        let rules =
            self.of_single_nodes().map(|it| (it.rule.key.as_str(), it.least, it.has_itself));
        Strictness(rules.collect(), self.removals)
    }

    /// Whether the node stays ruled out for as long as the strictness stays.
    pub fn bars(&self, node: usize) -> bool {
        self.of_single_nodes().any(|it| it.failed_filter(node).is_some())
    }
}
