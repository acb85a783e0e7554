//! What the scheduler must know of the pods that ask for other sizes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aliquot_cluster::object::namespace;
use aliquot_cluster::{elastic, pod};
use aliquot_model::{Assignment, ResizeProgress, Uid};
use k8s_openapi::api::core::v1::Pod;

use super::admission::Admission;
use super::caps::Holdup;
use super::containers;
use super::pace::{Clock, RETRY};
use super::state::State;

/// A limiter reads its limits four times a second, and the kernel's cap follows within a second.
const OBEYED_WITHIN: Duration = Duration::from_millis(1500);

pub fn progress(
    state: &mut State,
    admission: &Admission,
    clock: &mut Clock,
) -> BTreeMap<Uid, ResizeProgress> {
    let (before, mut all) = (std::mem::take(&mut state.resized_at), BTreeMap::new());
    let is_elastic = state.is_elastic();
    for (uid, own) in admission.node_pods.pods.iter().filter(|_| is_elastic) {
        let Some(Ok(assignment)) = pod::assignment(own) else { continue };
        let wish = elastic::wish(&own.metadata).and_then(Result::ok).unwrap_or_default();
        if wish.changes(&assignment).next().is_none() && !assignment.is_being_resized() {
            continue;
        }
        clock.again_within(RETRY);
        let Some(fixed) = fixed(state, admission, (uid, own), &assignment) else { continue };
        let (revision, outcome) =
            (assignment.revision(), has_its_limits(state, admission, uid, &assignment));
        let key = (uid.clone(), revision);
        let since: Option<Instant> =
            outcome.is_ok().then(|| before.get(&key).copied().unwrap_or(clock.now));
        state.resized_at.extend(since.map(|it| (key, it)));
        let is_applied = assignment.is_being_resized()
            && since.is_some_and(|it| clock.has_reached(it + OBEYED_WITHIN));
        all.insert(
            uid.clone(),
            ResizeProgress { revision, is_applied, obstacle: outcome.err().flatten(), fixed },
        );
    }
    all
}

/// The containers that no change of limits would reach. `None` until each has been looked into.
fn fixed(
    state: &State,
    admission: &Admission,
    (uid, own): (&Uid, &Pod),
    assignment: &Assignment,
) -> Option<BTreeMap<String, String>> {
    let is_exempt = admission.hardware.uncapped_namespaces.contains(&namespace(&own.metadata));
    let mut fixed = BTreeMap::new();
    for entry in admission.node_pods.own().filter(|it| it.pod == *uid) {
        let (name, grants) = assignment.containers.get_key_value(&entry.container)?;
        let status = pod::statuses(own).find(|it| it.name == *name);
        let is_running =
            status.and_then(|it| it.state.as_ref()).is_some_and(|it| it.running.is_some());
        let unenforced =
            state.inspection_found.as_ref().and_then(|it| it.found.unenforced.get(uid)?.get(name));
        let why = match unenforced {
            _ if is_exempt => "is not held to its share, as its namespace is uncapped".to_owned(),
            _ if !is_running
                || !admission.hardware.needs_limiter(grants)
                || state.has_live_limiter(&entry.token)? =>
            {
                continue;
            }
            Some(cause) => format!("is not held to its share, as {cause}"),
            None => {
                "has the limiter of an earlier release, which cannot change a cap; restart it first"
                    .to_owned()
            }
        };
        fixed.insert(name.clone(), why);
    }
    Some(fixed)
}

/// Whether the files on the host have the new sizes. The error may say what keeps them from it.
fn has_its_limits(
    state: &State,
    admission: &Admission,
    uid: &Uid,
    assignment: &Assignment,
) -> Result<(), Option<String>> {
    for entry in admission.node_pods.own().filter(|it| it.pod == *uid) {
        // One with no files yet gets the new sizes with them.
        let Some(written) = state.observed.limits.get(&entry.token) else { continue };
        let (name, grants) = assignment.containers.get_key_value(&entry.container).ok_or(None)?;
        let (spec, holdup) =
            containers::spec_and_holdup(entry, admission).map_err(|it| Some(it.to_string()))?;
        match holdup {
            Some(Holdup::NoRoom) => {
                Err(Some("the room is still in use by another pod's containers".to_owned()))
            }
            Some(Holdup::UsesMore) => Err(grants.first().map(|it| {
                format!("container {name:?} still uses more than {}", it.share.cap().memory)
            })),
            None if spec.limits == *written => Ok(()),
            _ => Err(None),
        }?;
    }
    Ok(())
}
