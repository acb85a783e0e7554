//! What each namespace holds beyond its guarantees, counting only the pods that are staying.

use std::collections::HashMap;

use aliquot_model::{Dimension, Holder, Mib, Quota, Uid};

use super::node::Repayment;
use crate::quota::Allowance;
use crate::state::ClusterState;

struct Loan {
    quota: Quota,
    guarantee: Allowance,
}

impl Loan {
    fn part_of(&self, holder: &Holder) -> u128 {
        match self.quota.covers(&holder.scope.scopes) {
            true => self.guarantee.read_charge(&holder.charge),
            false => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Loans {
    by_namespace: HashMap<String, Vec<Loan>>,
    largest_card: Mib,
}

impl Loans {
    pub fn new(cluster: &ClusterState, passing: &[Uid]) -> Self {
        let mut absent = HashMap::<&str, Vec<Uid>>::new();
        for (uid, (_, holder)) in passing.iter().filter_map(|it| Some((it, cluster.holder(it)?))) {
            absent.entry(&holder.scope.namespace).or_default().push(uid.clone());
        }
        let of_namespace = |namespace: &str| {
            let absent = absent.get(namespace).map_or(&[][..], Vec::as_slice);
            let [_, guarantees] = cluster.standing(namespace, absent);
            let loan = |guarantee: Allowance| {
                Some(Loan { quota: cluster.quota(namespace, &guarantee.quota)?.clone(), guarantee })
            };
            (namespace.to_owned(), guarantees.into_iter().filter_map(loan).collect())
        };
        let by_namespace = cluster.guaranteed_namespaces().map(of_namespace).collect();
        // One card of each node is enough to tell the scale.
        let cards = cluster.nodes().filter_map(|(_, account)| account.cards().first());
        Self { by_namespace, largest_card: cards.map(|it| it.uncut).max().unwrap_or_default() }
    }

    /// What the eviction of these pods, which are of one namespace, would give back. It is empty if
    /// no guarantee covers them.
    pub fn repayments(&self, holders: &[&Holder]) -> Vec<Repayment> {
        let repayment = |loan: &Loan| Repayment {
            loan: std::ptr::from_ref(loan).addr(),
            amount: holders.iter().map(|it| loan.part_of(it)).sum(),
            borrowed: loan.guarantee.spent.saturating_sub(loan.guarantee.cap.limit),
        };
        let loans = holders.first().and_then(|it| self.by_namespace.get(&it.scope.namespace));
        loans.into_iter().flatten().map(repayment).filter(|it| it.amount > 0).collect()
    }

    /// Whether a pod that is not counted yet would be borrowed wholly.
    pub fn is_beyond(&self, holder: &Holder) -> bool {
        let mut loans = self.by_namespace.get(&holder.scope.namespace).into_iter().flatten();
        loans.any(|it| it.part_of(holder) > 0 && it.guarantee.spent >= it.guarantee.cap.limit)
    }

    /// How far a namespace is past a guarantee, in thousandths of a card.
    pub fn excess(&self, namespace: &str) -> u128 {
        let in_cards = |Loan { guarantee: it, .. }: &Loan| {
            let borrowed = it.spent.saturating_sub(it.cap.limit);
            match it.cap.meter.dimension {
                Dimension::Memory => borrowed * 1000 / u128::from(self.largest_card.0.max(1)),
                Dimension::Compute => borrowed,
                Dimension::Count | Dimension::CountOf(_) => borrowed * 1000,
            }
        };
        self.by_namespace.get(namespace).into_iter().flatten().map(in_cards).max().unwrap_or(0)
    }

    pub fn repay(&mut self, holder: &Holder) {
        for loan in self.by_namespace.get_mut(&holder.scope.namespace).into_iter().flatten() {
            loan.guarantee.spent = loan.guarantee.spent.saturating_sub(loan.part_of(holder));
        }
    }
}
