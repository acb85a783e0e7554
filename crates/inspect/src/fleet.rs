//! The part of the fleet that was asked for, as far as the asker may see it.

use std::collections::HashSet;
use std::time::Instant;

use aliquot_cluster::object::abridged;
use aliquot_cluster::pod;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_cluster::view::{CardView, NodeView, PodView};
use aliquot_scheduler::state::objects;
use aliquot_scheduler::state::quota_use;
pub use aliquot_scheduler::state::quota_use::QuotaView;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::overview::{Digests, Overview};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    /// The cards and the quotas.
    #[default]
    All,
    Cards,
    /// The same, with only the pods that are not held to their shares.
    Totals,
    Pods,
    Quotas,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    pub subject: Subject,
    /// Of the node, the pod or the quota.
    pub name: Option<String>,
    /// Of the pods or the quotas.
    pub namespace: Option<String>,
    pub selector: Option<String>,
    pub idle_seconds: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fleet {
    pub overview: Overview,
    pub quotas: Vec<QuotaView>,
    /// What is missing or out of date.
    pub warnings: Vec<String>,
    /// The one namespace whose pods it has, if the asker may see no others.
    pub tenant: Option<String>,
    pub has_scheduler: bool,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub query: &'a Query,
    pub tenant: Option<&'a str>,
    /// The namespaces and names that the query's selector picks.
    pub picked: Option<&'a HashSet<(String, String)>>,
}

impl Request<'_> {
    fn picks(&self, namespace: &str, name: &str) -> bool {
        self.query.name.as_ref().is_none_or(|it| it == name)
            && self.picked.is_none_or(|all| all.contains(&(namespace.into(), name.into())))
    }

    /// For a pod or a quota.
    fn shows(&self, namespace: &str, name: &str) -> bool {
        let is_the_subject = matches!(self.query.subject, Subject::Pods | Subject::Quotas);
        let is_asked_for = || {
            self.query.namespace.as_ref().is_none_or(|it| it == namespace)
                && self.picks(namespace, name)
        };
        self.tenant.is_none_or(|it| it == namespace) && (!is_the_subject || is_asked_for())
    }

    fn has_node(&self, node: &NodeView) -> bool {
        match self.query.subject {
            Subject::Pods => node
                .cards
                .iter()
                .flat_map(|it| &it.pods)
                .any(|it| self.shows(&it.namespace, &it.name)),
            Subject::Quotas => false,
            _ => self.picks("", &node.name),
        }
    }

    /// It may still have what the asker must not see. Its nodes are those whose use is wanted.
    pub fn begin(&self, snapshot: &Snapshot, rules: &Rules, digests: &mut Digests) -> Fleet {
        let overview =
            digests.overview(snapshot, &rules.dialects, |it| self.has_node(it).then(|| it.clone()));
        let is_bare =
            !snapshot.nodes.iter().any(|it| aliquot_cluster::node::has_inventory(&it.metadata));
        Fleet {
            overview,
            quotas: if matches!(self.query.subject, Subject::All | Subject::Quotas) {
                self.quotas(snapshot, rules)
            } else {
                Vec::new()
            },
            warnings: Vec::from_iter(
                is_bare.then(|| "No node has published a card; run `aliquot doctor`".to_owned()),
            ),
            tenant: self.tenant.map(String::from),
            has_scheduler: snapshot.component("scheduler").any(pod::is_ready),
        }
    }

    fn quotas(&self, all: &Snapshot, rules: &Rules) -> Vec<QuotaView> {
        let mut quotas = all.quotas.clone();
        quotas.retain(|it| {
            self.shows(&it.namespace().unwrap_or_default(), &it.name_any())
                && !objects::read_quota(rules, Some(it)).is_blank()
        });
        let namespaces: HashSet<_> =
            quotas.iter().map(|it| it.metadata.namespace.clone()).collect();
        let pods: Vec<_> = all
            .pods
            .iter()
            .filter(|it| namespaces.contains(&it.metadata.namespace))
            .cloned()
            .collect();
        let homes: HashSet<_> = pods.iter().filter_map(|it| pod::node_name(it)).collect();
        let nodes =
            all.nodes.iter().filter(|it| homes.contains(&*it.name_any())).cloned().collect();
        let part = Snapshot::new(nodes, pods, quotas, all.claims().values().cloned().collect());
        quota_use::views(&objects::of_snapshot(rules, &part, &[], Instant::now()))
    }

    pub fn finish(&self, mut fleet: Fleet, statuses: &Statuses) -> Fleet {
        let (Overview { nodes, waiting, stranded }, mut silent) = (&mut fleet.overview, Vec::new());
        for node in nodes.iter_mut() {
            match statuses.get(&node.name) {
                Some(Ok(status)) => *node = std::mem::take(node).with_use(status),
                Some(Err(cause)) => silent.push((node.name.clone(), cause)),
                None => {}
            }
            node.cards.iter_mut().for_each(|card| self.narrow(card));
        }
        if self.query.subject == Subject::Pods {
            nodes.iter_mut().for_each(|it| it.cards.retain(|card| !card.pods.is_empty()));
            nodes.retain(|it| !it.cards.is_empty());
        }
        waiting
            .retain(|it| self.shows(&it.namespace, &it.name) && self.query.idle_seconds.is_none());
        stranded.retain(|it| {
            self.query.subject != Subject::Pods && self.tenant.is_none() && self.picks("", &it.node)
        });
        let (names, causes): (Vec<_>, Vec<_>) = silent.into_iter().unzip();
        fleet.warnings.extend(
            causes.first().map(|it| format!("Use is not known on {}: {it}", abridged(&names, 3))),
        );
        fleet
    }

    fn narrow(&self, card: &mut CardView) {
        // A card's use tells of all its pods, and an operator's reason may name anyone.
        if let Some(own) = self.tenant {
            let is_own = !card.pods.is_empty() && card.pods.iter().all(|it| it.namespace == own);
            card.used.take_if(|_| !is_own && !card.booked.memory.is_zero());
            card.cordon_reason = None;
        }
        let is_wanted =
            |it: &PodView| self.query.subject != Subject::Totals || it.unenforced().is_some();
        card.pods.retain(|it| {
            self.shows(&it.namespace, &it.name)
                && it.idle() >= self.query.idle_seconds
                && is_wanted(it)
        });
    }
}
