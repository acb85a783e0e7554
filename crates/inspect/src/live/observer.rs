//! Answers `top` and `explain` from a mirror of the cluster, in the inspector or in the command itself.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::pod;
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_plan::{Explanation, Input, Question, Readings};
use anyhow::{anyhow, ensure};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::Api;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::agents::statuses;
use super::client::{plain, selected};
use super::mirror::Mirror;
use super::rehearsal::explain_gang;
use crate::fleet::{Fleet, Query, Request, Subject};
use crate::overview::Digests;

/// For all the agents together. Those that are late are shown with no figures of use.
const AGENTS_PATIENCE: Duration = Duration::from_secs(5);
/// More agents than this are not asked while someone waits, if their last answers are at hand.
const MOST_AGENTS: usize = 200;
const UPKEEP_PERIOD: Duration = Duration::from_secs(10);
const ROUND_LIFE: Duration = Duration::from_secs(60);
/// For how long all agents go on being asked, after someone has wanted that.
const INTEREST_LIFE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub struct Explained {
    pub explanation: Explanation,
    pub warnings: Vec<String>,
}

/// The last answers of all agents.
#[derive(Default)]
struct Round {
    wanted: Option<Instant>,
    answers: Option<(Instant, Arc<Statuses>)>,
}

pub struct Observer {
    pub mirror: Mirror,
    pub rules: Rules,
    memos: Mutex<(Digests, Readings)>,
    round: Mutex<Round>,
}

impl Observer {
    pub fn new(mirror: Mirror, rules: Rules) -> Self {
        Self { mirror, rules, memos: Mutex::default(), round: Mutex::default() }
    }

    /// Reads what has changed before anyone asks. It never ends.
    pub async fn keep_up(&self) {
        loop {
            let snapshot = self.mirror.snapshot();
            {
                let (digests, readings) = &mut *self.memos.lock().await;
                digests.overview(&snapshot, &self.rules.dialects, |_| None);
                readings.forget_the_gone();
                // A question would show the error.
                _ = Input::new(self.rules.dialects.clone()).add_cluster(&snapshot, None, readings);
            }
            let is_wanted =
                self.round.lock().await.wanted.is_some_and(|it| it.elapsed() < INTEREST_LIFE);
            if is_wanted {
                let answers = statuses(&self.mirror, &snapshot, |_| true, ROUND_LIFE / 2).await;
                self.round.lock().await.answers = Some((Instant::now(), answers.into()));
            }
            sleep(UPKEEP_PERIOD).await;
        }
    }

    async fn statuses(&self, snapshot: &Snapshot, nodes: &HashSet<&str>) -> Arc<Statuses> {
        if nodes.len() > MOST_AGENTS {
            let mut round = self.round.lock().await;
            round.wanted = Some(Instant::now());
            if let Some((_, all)) = round.answers.as_ref().filter(|it| it.0.elapsed() < ROUND_LIFE)
            {
                return all.clone();
            }
        }
        statuses(&self.mirror, snapshot, |it| nodes.contains(it), AGENTS_PATIENCE).await.into()
    }

    /// `tenant` is the one namespace that the asker may see, if it may not see all.
    pub async fn fleet(&self, query: &Query, tenant: Option<&str>) -> anyhow::Result<Fleet> {
        let (client, namespace) = (&self.mirror.client, tenant.or(query.namespace.as_deref()));
        let picked = match (&query.selector, query.subject) {
            (Some(it), Subject::Pods) => Some(selected::<Pod>(client, it, namespace).await?),
            (Some(it), Subject::Quotas) => {
                Some(selected::<ResourceQuota>(client, it, namespace).await?)
            }
            (Some(it), _) => Some(selected::<Node>(client, it, None).await?),
            (None, _) => None,
        };
        let (request, snapshot) =
            (Request { query, tenant, picked: picked.as_ref() }, self.mirror.snapshot());
        let mut fleet = request.begin(&snapshot, &self.rules, &mut self.memos.lock().await.0);
        let shown = fleet.overview.nodes.iter().map(|it| it.name.as_str()).collect();
        let (statuses, staleness) =
            tokio::join!(self.statuses(&snapshot, &shown), self.mirror.staleness());
        // It is the cause of all else that is missing.
        let statuses = if staleness.is_some() { Arc::default() } else { statuses };
        fleet.warnings.extend(staleness);
        Ok(request.finish(fleet, &statuses))
    }

    pub async fn explain(
        &self,
        namespace: &str,
        name: &str,
        tenant: Option<&str>,
    ) -> anyhow::Result<Explained> {
        ensure!(
            tenant.is_none_or(|it| it == namespace),
            "you may not list the pods of the namespace {namespace}"
        );
        let is_a_name = |it: &str| {
            it.starts_with(char::is_alphanumeric)
                && it.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it))
        };
        ensure!(
            is_a_name(namespace) && is_a_name(name),
            "{namespace}/{name} is not the name of a pod"
        );
        let (client, rules) = (&self.mirror.client, &self.rules);
        let pod = Api::<Pod>::namespaced(client.clone(), namespace).get(name).await;
        let pod =
            &pod.map_err(|error| anyhow!("in the namespace {namespace}: {}", plain(&error)))?;
        let snapshot = &self.mirror.snapshot();
        let question = Question { snapshot, rules, pod, is_tenants: tenant.is_some() };
        let mut explanation = crate::explain::explain(question, &mut self.memos.lock().await.1)?;
        explain_gang(client, (snapshot, rules), pod, &mut explanation).await?;
        let home = explanation.node.as_deref().filter(|_| !explanation.containers.is_empty());
        let (statuses, mut warnings) =
            (self.statuses(snapshot, &home.into_iter().collect()).await, Vec::new());
        for (node, status) in statuses.iter() {
            match status {
                Ok(status) => explanation
                    .unenforced
                    .extend(status.unenforced.get(&pod::uid(pod)).cloned().unwrap_or_default()),
                Err(cause) => warnings
                    .push(format!("It is not known whether {node} enforces its share: {cause}")),
            }
        }
        Ok(Explained { explanation, warnings })
    }
}
