//! Answers the kubelet's calls, or lets them wait for what is about to come.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_cluster::{claim, pod};
use aliquot_model::{DeviceId, Uid};
use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;

use super::action::{Action, FileAction};
use super::admission::Admission;
use super::call::{Call, OpenCall, RuntimeCheck, Verdict};
use super::cannot_start::CannotStart;
use super::pace::Clock;
use super::state::State;
use super::{claims, containers, cutting};
use crate::container::token::Token;
use crate::discovery::runtime::Runtime;
use crate::node_pods::NodePods;

/// The kubelet gives PreStart 30 seconds, and tries again after an error.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(5);
const TERMINATION_PATIENCE: Duration = Duration::from_secs(20);
/// It gives a claim 45 seconds, and after an error may not try again for a minute.
const CLAIM_PATIENCE: Duration = Duration::from_secs(25);
/// Nothing tells of the end of a deleted pod's containers.
const POLL: Duration = Duration::from_millis(500);

const UNHEARD_OF: &str = "the node's agent has not heard of the pod from the API server yet; the container starts once it has";

/// Why a call is not answered yet.
#[derive(Debug, thiserror::Error)]
#[error("not yet")]
enum Wait {
    ForNews,
    ForDiscovery,
}

/// Returns whether a call waits for a discovery.
pub fn open_calls(
    state: &mut State,
    admission: &mut Admission,
    clock: &mut Clock,
    actions: &mut Vec<Action>,
) -> bool {
    let (mut awaits_discovery, mut has_changed_claims) = (false, false);
    for OpenCall { call, since, caller } in std::mem::take(&mut state.calls) {
        let mut attempt =
            Attempt { state, admission, since, waited: clock.now - since, files: Vec::new() };
        let verdict = match &call {
            _ if caller.is_closed() => continue,
            // The account does not show that change yet.
            _ if has_changed_claims => Err(Wait::ForNews.into()),
            Call::StartContainer { resource, slots } => attempt.start(resource, slots),
            Call::PrepareClaim(token, claim) => attempt.prepare(token, claim).map(|()| None),
            Call::UnprepareClaim(token) => attempt.unprepare(token).map(|()| None),
        };
        let first = attempt.files;
        if let Some(wait) = verdict.as_ref().err().and_then(|it| it.downcast_ref()) {
            awaits_discovery |= matches!(wait, Wait::ForDiscovery);
            if matches!(call, Call::PrepareClaim(..)) && !first.is_empty() {
                has_changed_claims = true;
                actions.extend(first.into_iter().map(Action::File));
            }
            state.calls.push(OpenCall { call, since, caller });
        } else {
            has_changed_claims |= !matches!(call, Call::StartContainer { .. });
            actions.push(Action::Answer { caller, first, verdict });
        }
    }
    if has_changed_claims || !state.calls.is_empty() {
        clock.again_within(if has_changed_claims { Duration::ZERO } else { POLL });
    }
    awaits_discovery
}

struct Attempt<'a, 'b> {
    state: &'a mut State,
    admission: &'a mut Admission<'b>,
    since: Instant,
    waited: Duration,
    files: Vec<FileAction>,
}

impl<'b> Attempt<'_, 'b> {
    /// Fails with `error` once the call has waited for `patience`.
    fn wait(&self, patience: Duration, error: impl Into<anyhow::Error>) -> anyhow::Error {
        if self.waited < patience { Wait::ForNews.into() } else { error.into() }
    }

    fn node_pods(&self) -> anyhow::Result<&'b NodePods> {
        let unreadable = self.state.observed.checkpoint_error.clone();
        unreadable.map_or(Ok(self.admission.node_pods), |cause| Err(anyhow!(cause)))
    }

    /// A container waits for a look at the hardware only if the last one no longer holds.
    fn runtime(&self) -> anyhow::Result<&'b Runtime> {
        if self.state.observed.is_hardware_stale && self.state.discovered_at < Some(self.since) {
            bail!(Wait::ForDiscovery);
        }
        self.admission
            .hardware
            .runtime
            .as_ref()
            .context("the container runtime is unknown; see the Node's events")
    }

    fn start(&mut self, resource: &str, slots: &BTreeSet<String>) -> Verdict {
        let NodePods { pods, checkpoint, .. } = self.node_pods()?;
        // One pod's init and app containers can hold the same slots.
        let entries =
            || checkpoint.own.iter().filter(|it| it.resource == resource && it.slots == *slots);
        let Some(uid) = entries().next().map(|it| &it.pod) else {
            // Its cards come with the reply of the plugin that gave them, which the kubelet has kept.
            let is_inherited =
                checkpoint.foreign.iter().any(|it| it.resource == resource && it.ids == *slots);
            ensure!(is_inherited, "the kubelet's checkpoint does not show the container yet");
            return Ok(None);
        };
        let is_static = pods.values().any(|it| pod::mirrored(it) == Some(&uid.0));
        ensure!(
            pods.contains_key(uid) || !is_static,
            "a static pod cannot have GPUs; make it a DaemonSet"
        );
        // The kubelet's watch can be ahead of ours.
        let pod = pods.get(uid).ok_or_else(|| self.wait(WATCH_PATIENCE, anyhow!(UNHEARD_OF)))?;
        let runtime = self.runtime()?;
        for entry in entries() {
            let spec = containers::spec(entry, self.admission).map_err(|why| match why {
                // A pod that came by another way than our scheduler gets it a moment later.
                CannotStart::Unassigned { .. } => self.wait(ASSIGNMENT_PATIENCE, why),
                CannotStart::Terminating(_) | CannotStart::NotYetCut { .. } => {
                    self.wait(TERMINATION_PATIENCE, why)
                }
                _ => why.into(),
            })?;
            let mut cards = spec.limits.cards.iter().map(|it| DeviceId(it.id.clone()));
            if cards.any(|it| cutting::may_be_taken_away(self.state, &it)) {
                bail!(Wait::ForDiscovery);
            }
            self.files.push(self.admission.give(&entry.token, spec));
        }
        let class = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.clone());
        Ok(runtime.depends_on_handler().then(|| RuntimeCheck { runtime: runtime.clone(), class }))
    }

    /// Preparing a claim again gives the same files and the same names.
    fn prepare(&mut self, token: &Token, object: &ResourceClaim) -> anyhow::Result<()> {
        let (pods, mut users) = (
            &self.node_pods()?.pods,
            object.status.iter().flat_map(|it| it.reserved_for.iter().flatten()),
        );
        if !users.any(|user| pods.contains_key(&Uid(user.uid.as_str().into()))) {
            return Err(self.wait(WATCH_PATIENCE, anyhow!(UNHEARD_OF)));
        }
        self.runtime()?;
        let claim = claim::read(object, &self.admission.hardware.inventory().devices);
        self.state.awaited.insert(token.clone(), claim.clone());
        claims::admit(token, &claim, self.admission).map_err(|why| match why {
            claims::Refused::Occupied { .. } => self.wait(CLAIM_PATIENCE, why),
            _ => why.into(),
        })?;
        if claim.parts.iter().any(|it| {
            cutting::may_be_taken_away(self.state, &it.grant.id) && it.grant.share.start.is_none()
        }) {
            bail!(Wait::ForDiscovery);
        }
        // The record is first, so that whatever follows is counted and is cleared up. It is also
        // what has the claim's instances cut.
        let record = FileAction::RecordClaim(token.clone(), claim.clone());
        match claims::spec(token, &claim, self.admission) {
            Ok(spec) => self.files = vec![record, self.admission.give(token, spec)],
            Err(why @ CannotStart::NotYetCut { .. }) => {
                self.files.extend(
                    self.admission.account.holder(&token.uid()).is_none().then_some(record),
                );
                return Err(self.wait(CLAIM_PATIENCE, why));
            }
            Err(why) => bail!(why),
        }
        Ok(())
    }

    fn unprepare(&mut self, token: &Token) -> anyhow::Result<()> {
        self.state.awaited.remove(token);
        self.runtime()?;
        self.files =
            vec![FileAction::RemoveFiles(token.clone()), FileAction::ForgetClaim(token.clone())];
        Ok(())
    }
}
