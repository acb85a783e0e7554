//! What stands in the way of one namespace's pods, from what its owner may see.

use aliquot_model::Check;

use super::notes::Notes;
use crate::fleet::Fleet;
use crate::overview::Waiting;

const ASK: &str = "ask an operator to run `aliquot doctor`";

pub(super) fn check(Fleet { overview, quotas, has_scheduler, .. }: &Fleet) -> Notes {
    let mut notes = Notes::default();
    if !has_scheduler {
        notes.add(Check::Scheduler.problem("no replica of the scheduler is ready", ASK));
    }
    for node in &overview.nodes {
        if let Some(why) = &node.closed {
            notes.add_on(
                &node.name,
                Check::Agent.warning(format!("no GPU pods are taken: {why}"), ASK),
            );
        }
        for card in &node.cards {
            if let Some(why) = &card.fault {
                notes.add_on(
                    &node.name,
                    Check::Card.warning(format!("card {} is unhealthy: {why}", card.name), ASK),
                );
            }
            if card.cordoned {
                let cause = format!("card {} is cordoned", card.name);
                notes.add_on(
                    &node.name,
                    Check::Card.warning(cause, "ask an operator when it returns"),
                );
            }
            for (pod, why) in card.pods.iter().filter_map(|it| Some((&it.name, it.unenforced()?))) {
                let cause = format!("the pod {pod} is not held to its share, as {why}");
                notes.add_on(
                    &node.name,
                    Check::Unenforced.warning(cause, format!("run `aliquot explain {pod}`")),
                );
            }
        }
    }
    for it in quotas.iter().filter(|it| it.limit.is_some_and(|limit| it.used >= limit)) {
        let cause = format!("the quota {} has no {} {} left", it.name, it.vendor, it.unit);
        notes.add(Check::Scheduler.warning(cause, "end a pod, or ask for a larger quota"));
    }
    if let Some(Waiting { name, .. }) = overview.waiting.first() {
        let names: Vec<_> = overview.waiting.iter().map(|it| &it.name).collect();
        let cause = format!("pods wait for GPUs: {}", aliquot_cluster::object::abridged(&names, 3));
        notes.add(Check::Scheduler.warning(cause, format!("run `aliquot explain {name}`")));
    }
    notes
}
