//! For how long each container has held a GPU without computing. Where that cannot be told, it has not.

use std::collections::BTreeMap;

use aliquot_cluster::pod;
use aliquot_model::{CardUse, DeviceId, NodeAccount, Record, Uid};
use serde::{Deserialize, Serialize};

use crate::node_pods::NodePods;

/// After a longer time with no look, anything may have computed meanwhile.
const LONGEST_GAP: u64 = 120;

/// The times are in seconds since the epoch.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleLog {
    seen: u64,
    /// By pod and container.
    since: BTreeMap<Uid, BTreeMap<String, u64>>,
}

impl Record for IdleLog {
    const NAME: &'static str = "idle.json";
    const VERSION: u32 = 1;
}

/// `None` if the driver does not say, or sees work on the card that it gives to no container.
fn computes(card: &CardUse, pod: &Uid, container: &str) -> Option<bool> {
    let mut listed = card.pods.values().flat_map(BTreeMap::values);
    let is_explained =
        card.all.percent.is_none_or(|it| it == 0) || listed.any(|it| it.percent > Some(0));
    let own = card.pods.get(pod).and_then(|it| it.get(container)).unwrap_or(&card.absent);
    Some(own.percent.filter(|_| is_explained)? > 0)
}

impl IdleLog {
    /// Returns the seconds of each running container of a pod that has cards.
    pub fn advance(
        &mut self,
        now: u64,
        cards: &BTreeMap<DeviceId, CardUse>,
        (node_pods, account): (&NodePods, &NodeAccount),
    ) -> BTreeMap<Uid, BTreeMap<String, u64>> {
        let mut before = std::mem::take(&mut self.since);
        before.retain(|_, _| now.abs_diff(self.seen) <= LONGEST_GAP);
        for (uid, own) in &node_pods.pods {
            let claims = node_pods.claimants().filter(|(.., it)| pod::uid(it) == *uid);
            let holders = claims.map(|(token, ..)| token.uid()).chain([uid.clone()]);
            let allocations: Vec<_> =
                holders.filter_map(|it| Some(&account.holder(&it)?.allocation)).collect();
            let ids: Vec<_> =
                allocations.iter().flat_map(|it| it.iter()).map(|(id, _)| id).collect();
            let running = pod::statuses(own)
                .filter(|it| it.state.as_ref().is_some_and(|it| it.running.is_some()));
            let since = |name: &String| {
                let each = ids.iter().map(|id| computes(cards.get(id)?, uid, name));
                let is_busy = each.collect::<Option<Vec<_>>>()?.into_iter().max()?;
                let earlier = before.get(uid).and_then(|it| it.get(name)).filter(|_| !is_busy);
                Some((name.clone(), earlier.map_or(now, |it| now.min(*it))))
            };
            let containers: Option<BTreeMap<_, _>> = running.map(|it| since(&it.name)).collect();
            self.since.extend(containers.filter(|it| !it.is_empty()).map(|it| (uid.clone(), it)));
        }
        self.seen = now;
        let seconds = |all: &BTreeMap<String, u64>| {
            all.iter().map(|(name, since)| (name.clone(), now - since)).collect()
        };
        self.since.iter().map(|(uid, all)| (uid.clone(), seconds(all))).collect()
    }
}

#[cfg(test)]
mod tests {
    use aliquot_model::{Mib, Use};
    use serde_json::json;

    use super::*;
    use crate::fixtures::{hardware, pod};
    use crate::node_pods::live;

    #[test]
    fn the_clock_starts_again_at_any_work_and_whenever_that_cannot_be_told() {
        let mut running = k8s_openapi::api::core::v1::Pod::clone(&pod("oak", "a", 9, true));
        running.status = serde_json::from_value(
            json!({"containerStatuses": [{"name": "main", "state": {"running": {}}}]}),
        )
        .unwrap();
        let node_pods = NodePods { pods: live([running.into()]), ..NodePods::default() };
        let (account, mut log, oak) =
            (node_pods.account(&hardware(), Vec::new()), IdleLog::default(), Uid("oak".into()));
        let mut look = |now, card: Option<u32>, own: Option<u32>| {
            let of = |percent| Use { memory: Mib(9), percent };
            let pods = [(oak.clone(), [("main".into(), of(own))].into())].into();
            let cards =
                [(DeviceId("a".into()), CardUse { all: of(card), pods, ..CardUse::default() })]
                    .into();
            // As if the agent had restarted.
            log = IdleLog::decode(&log.encode()).unwrap();
            log.advance(now, &cards, (&node_pods, &account)).get(&oak).map(|it| it["main"])
        };
        let (idle, busy) = (Some(0), Some(30));
        assert_eq!(
            [look(0, idle, idle), look(90, idle, idle), look(95, busy, busy), look(99, idle, idle)],
            [0, 90, 0, 4].map(Some)
        );
        assert_eq!([look(100, busy, idle), look(105, None, None)], [None; 2]);
        assert_eq!([look(110, idle, idle), look(300, idle, idle)], [Some(0); 2]);
        assert!(IdleLog::decode(r#"{"version":1,"seen":9,"since":{"oak":{"main":7}}}"#).is_ok());
    }
}
