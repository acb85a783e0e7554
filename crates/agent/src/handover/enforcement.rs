//! Looks into the running containers: puts back the limits that the host has lost, adds the kernel's
//! caps, and finds what holds each share, and the cards that nobody asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::time::Duration;

use aliquot_cluster::{claim, namespace, pod, spec};
use aliquot_core::assignment::Grant;
use aliquot_core::books::PodUid;
use aliquot_core::dra::Allocation;
use aliquot_core::finding::{Check, Finding};
use aliquot_core::status::Enforcer;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use tokio::time::{sleep, timeout};

use super::files::Files;
use super::lapse::Lapse;
use super::{PRELOAD_PATH, Token, cgroup, claims, ffi, limiter};
use crate::containers::{self, Container};
use crate::survey::Survey;
use crate::tenants::Tenants;
use crate::{Agent, SURVEY_PERIOD, events};

/// Such a file has the id that a container's pod was last told of, so that a new agent repeats no event.
const TOLD_PREFIX: &str = "inspected-";

/// It looks again when a pod changes, but not sooner than this.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Enforcement {
    /// By pod and container.
    pub unenforced: BTreeMap<PodUid, BTreeMap<String, String>>,
    pub held_by: BTreeMap<PodUid, BTreeMap<String, Vec<Enforcer>>>,
    pub findings: Vec<Finding>,
}

/// One container's cards, by slots or by one claim.
struct Holder<'a> {
    token: &'a Token,
    pod: &'a Pod,
    container: &'a str,
    claim: Option<&'a Allocation>,
}

impl Holder<'_> {
    fn running_id(&self) -> Option<&str> {
        let own = pod::statuses(self.pod).find(|it| it.name == self.container)?;
        own.state.as_ref()?.running.as_ref()?;
        Some(own.container_id.as_ref()?.split_once("://")?.1)
    }

    fn grants(&self) -> Vec<Grant> {
        let assigned = || pod::assignment(self.pod)?.ok()?.containers.remove(self.container);
        self.claim.map(|it| it.grants(None)).or_else(assigned).unwrap_or_default()
    }

    fn has_share(&self, survey: &Survey) -> bool {
        let is_share = |it: &Grant| {
            survey
                .gpus
                .iter()
                .any(|gpu| gpu.device.id == it.id && it.share.needs_limiter(&gpu.device))
        };
        self.grants().iter().any(is_share)
    }

    /// Sends the event once for each run of the container. `kind` tells it from the others.
    async fn tell(
        &self,
        agent: &Agent,
        files: &Files<'_>,
        kind: &str,
        (reason, note): (&str, String),
    ) {
        let (uid, container, id) =
            (pod::uid(self.pod), self.container, self.running_id().unwrap_or_default());
        let told =
            files.directory(self.token).join(format!("{TOLD_PREFIX}{kind}{uid}-{container}"));
        let note = format!("container {container:?} {note}");
        if !fs::read_to_string(&told).is_ok_and(|last| last == id)
            && warn(agent, self.pod, reason, &note).await
        {
            _ = fs::write(&told, id);
        }
    }
}

fn holders(tenants: &Tenants) -> Vec<Holder<'_>> {
    let by_slots = tenants.own().map(|it| Holder {
        token: &it.token,
        pod: &tenants.pods[&it.pod],
        container: &it.container,
        claim: None,
    });
    let by_claims = tenants.claimants().flat_map(|(token, claim, pod)| {
        let uses = claim::uses_of(pod, claim).into_iter();
        uses.map(move |it| Holder { token, pod, container: it.container, claim: Some(claim) })
    });
    by_slots.chain(by_claims).collect()
}

/// What need not be looked at again.
#[derive(Default)]
struct Inspector {
    /// The ids of the containers in which the limiter was seen.
    loaded: HashSet<String>,
    /// Those of the containers that the kernel caps.
    capped: HashSet<String>,
    /// Those of the containers whose limits could not be put back at the last try.
    broken: HashSet<String>,
    /// By container id, whether its claim was prepared for an earlier allocation.
    stale: HashMap<String, bool>,
    /// The pods that were told why their claim keeps them from starting.
    told: HashSet<PodUid>,
}

pub async fn keep_watch(agent: &Agent) -> anyhow::Result<()> {
    let mut inspector = Inspector::default();
    loop {
        match inspector.inspect(agent).await {
            Ok(found) => _ = agent.enforcement.send_replace(found),
            Err(error) => tracing::warn!("looking into the containers: {error:#}; trying again"),
        }
        sleep(LEAST_PAUSE).await;
        _ = timeout(SURVEY_PERIOD.saturating_sub(LEAST_PAUSE), agent.inspection_due.notified())
            .await;
    }
}

impl Inspector {
    async fn inspect(&mut self, agent: &Agent) -> anyhow::Result<Enforcement> {
        let (tenants, survey) = (agent.tenants()?, agent.survey.borrow().clone());
        let Some(runtime) = survey.runtime.as_ref().filter(|_| !survey.gpus.is_empty()) else {
            return Ok(Enforcement::default());
        };
        let (files, holders) = (Files::new(&agent.config.host, runtime), holders(&tenants));
        let running = containers::running(&agent.config.host);
        let is_running = |id: &String| holders.iter().any(|it| it.running_id() == Some(id));
        self.loaded.retain(is_running);
        self.capped.retain(is_running);
        self.broken.retain(is_running);
        self.stale.retain(|id, _| is_running(id));
        self.told.retain(|uid| tenants.pods.contains_key(uid));

        let (mut found, mut lapses) = (Enforcement::default(), BTreeMap::<_, BTreeSet<_>>::new());
        for holder @ Holder { pod, container, .. } in &holders {
            let Some(id) = holder.running_id() else {
                self.explain_wait(agent, holder, &tenants, &survey).await;
                continue;
            };
            let inside: Vec<_> = running.iter().filter(|it| it.cgroups.name(id)).collect();
            let mut lapse = self.seen_lapse(agent, &files, holder, id, &inside).await;
            let mut held_by = Vec::new();
            if let Some(limits) =
                files.limits(holder.token).filter(|_| files.has_limiter(holder.token))
            {
                if let Some(first) = inside.first().filter(|_| !self.capped.contains(id)) {
                    match cgroup::cap(agent, (&first.processes[0], id), &limits, &survey).await {
                        Ok(()) => _ = self.capped.insert(id.to_owned()),
                        Err(error) => tracing::debug!(id, "the kernel caps no memory: {error:#}"),
                    }
                }
                held_by.extend(self.capped.contains(id).then_some(Enforcer::Kernel));
                held_by.extend(
                    (self.loaded.contains(id) && lapse.is_none()).then_some(Enforcer::Limiter),
                );
                // AMD's compute units are in the environment too.
                let is_only_memory = limits
                    .cards
                    .iter()
                    .all(|it| it.compute_thousandths == 0 || it.compute_units.is_some());
                lapse
                    .take_if(|it| it.is_of_limiter() && self.capped.contains(id) && is_only_memory);
            } else if !files.has_limiter(holder.token) && holder.has_share(&survey) {
                let is_exempt = survey.uncapped_namespaces.contains(&namespace(&pod.metadata));
                lapse = lapse.or(is_exempt.then_some(Lapse::Exempt));
            }
            if !held_by.is_empty() {
                found
                    .held_by
                    .entry(pod::uid(pod))
                    .or_default()
                    .insert(container.to_string(), held_by);
            }
            let Some(lapse) = lapse else { continue };
            if lapse.needs_event() {
                let note = format!("is not held to its share, as {lapse}; {}", lapse.remedy());
                holder.tell(agent, &files, "", ("GPUShareNotEnforced", note)).await;
            }
            found
                .unenforced
                .entry(pod::uid(pod))
                .or_default()
                .insert(container.to_string(), lapse.to_string());
            lapses.entry(lapse).or_default().insert(qualified(pod));
        }
        for (lapse, pods) in lapses {
            let cause =
                format!("a container of {} is not held to its share, as {lapse}", listed(&pods));
            found.findings.push(Check::Unenforced.warning(cause, lapse.remedy()));
        }
        found.findings.extend(uninvited(agent, &tenants, &running));
        found.findings.extend(claims::mend_records(agent, &files, &tenants, &survey).await);
        Ok(found)
    }

    async fn seen_lapse(
        &mut self,
        agent: &Agent,
        files: &Files<'_>,
        holder: &Holder<'_>,
        id: &str,
        inside: &[&Container],
    ) -> Option<Lapse> {
        let own = |it: &&&Container| it.mounts.token.as_ref() == Some(holder.token);
        for Container { processes, .. } in
            inside.iter().filter(own).filter(|it| it.mounts.is_broken)
        {
            let _alone = agent.handover_lock.lock().await;
            let mounts = files.mounts(holder.token);
            match mounts.and_then(|all| ffi::mount_again(&agent.config.host, &processes[0], &all)) {
                Ok(()) => {
                    tracing::info!(pod = qualified(holder.pod), "put a container's limits back");
                    self.broken.remove(id);
                }
                // The files may be yet to be written again.
                Err(_) if self.broken.insert(id.to_owned()) => {}
                Err(error) => return Some(Lapse::Lost(error.to_string())),
            }
        }
        if let Some(claim) = holder.claim.filter(|_| !self.stale.contains_key(id)) {
            self.stale.extend(claims::is_stale(agent, claim).await.map(|it| (id.to_owned(), it)));
        }
        if self.stale.get(id) == Some(&true) {
            return Some(Lapse::StaleClaim);
        }
        if !files.has_limiter(holder.token) || self.loaded.contains(id) {
            return None;
        }
        let has_it = inside.iter().filter_map(|it| it.has_limiter()).max()?;
        if !has_it {
            let is_delivered = inside.iter().any(|it| it.mounts.preloads);
            return Some(if is_delivered { Lapse::Unloaded } else { Lapse::Undelivered });
        }
        self.loaded.insert(id.to_owned());
        let value =
            inside.iter().filter(own).find_map(|it| limiter::hidden_preloads(&it.processes[0]))?;
        let note = format!(
            "has the limiter's {PRELOAD_PATH} in place of its image's; to load those libraries too, set LD_PRELOAD to {value:?} in its env"
        );
        holder.tell(agent, files, "preload-", ("GPUPreloadHidden", note)).await;
        None
    }

    /// The kubelet does not ask about a claim that it has prepared for another pod. The runtime
    /// then fails the container, and does not say why.
    async fn explain_wait(
        &mut self,
        agent: &Agent,
        holder: &Holder<'_>,
        tenants: &Tenants,
        survey: &Survey,
    ) {
        let (uid, claim) = (pod::uid(holder.pod), holder.claim);
        let misuse = claim
            .filter(|_| !self.told.contains(&uid))
            .and_then(|it| claims::check_use(holder.pod, it, tenants, survey).err());
        if let Some(misuse) = misuse
            && warn(agent, holder.pod, "GPUClaimMisused", &misuse.to_string()).await
        {
            self.told.insert(uid);
        }
    }
}

async fn warn(agent: &Agent, pod: &Pod, reason: &str, note: &str) -> bool {
    let sent = events::about(agent, &pod.object_ref(&()), EventType::Warning, reason, note).await;
    sent.inspect_err(|error| tracing::warn!("{error:#}; trying again")).is_ok()
}

fn qualified(pod: &Pod) -> String {
    format!("{}/{}", namespace(&pod.metadata), pod.name_any())
}

fn listed(pods: &BTreeSet<String>) -> String {
    aliquot_cluster::abridged(&Vec::from_iter(pods), 3)
}

/// The pods that were made before the webhook could hide the cards from them, or while it was away.
fn uninvited(agent: &Agent, tenants: &Tenants, running: &[Container]) -> Option<Finding> {
    let is_entitled = |pod: &Pod| {
        agent.config.monitor_namespaces.contains(&namespace(&pod.metadata))
            || pod.spec.iter().flat_map(spec::members).any(|it| it.is_privileged())
            || tenants.foreign().any(|it| it.pod == pod::uid(pod))
    };
    let with_no_limits = running.iter().filter(|it| it.mounts.token.is_none());
    let owned = with_no_limits.filter_map(|it| {
        Some((it, tenants.pods.iter().find(|(uid, _)| it.cgroups.are_of(uid))?.1))
    });
    let pods: BTreeSet<_> = owned
        .filter(|(it, pod)| !is_entitled(pod) && it.has_nvidia_card())
        .map(|(_, pod)| qualified(pod))
        .collect();
    let cause = format!("a container of {} asks for no GPU, and can open one", listed(&pods));
    let remedy = "delete the pod, so that the webhook hides the cards from the next; list a monitor's namespace in nvidia.monitorNamespaces";
    (!pods.is_empty()).then(|| Check::VisibleDevices.warning(cause, remedy))
}
