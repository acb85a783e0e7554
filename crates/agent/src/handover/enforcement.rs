//! Looks into the running containers: puts back the limits that the host has lost, and finds the
//! shares that nothing enforces and the cards that nobody asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;

use aliquot_cluster::{claim, namespace, pod, spec};
use aliquot_core::assignment::Grant;
use aliquot_core::books::PodUid;
use aliquot_core::dra::Allocation;
use aliquot_core::finding::{Check, Finding};
use aliquot_core::inventory::Vendor;
use aliquot_core::units::Compute;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use tokio::time::sleep;

use super::files::Files;
use super::{Token, claims, ffi};
use crate::containers::{self, Container};
use crate::survey::Survey;
use crate::tenants::Tenants;
use crate::{Agent, SURVEY_PERIOD, events};

/// Such a file has the id that a container's pod was last told of, so that a new agent repeats no event.
const TOLD_PREFIX: &str = "inspected-";

#[derive(Clone, Debug, Default)]
pub struct Enforcement {
    /// By pod and container.
    pub unenforced: BTreeMap<PodUid, BTreeMap<String, String>>,
    pub findings: Vec<Finding>,
}

/// Why nothing holds a container to its share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
enum Lapse {
    #[error("its namespace is one of gpus.uncappedNamespaces")]
    Exempt,
    #[error("nothing can cap its memory on an AMD card")]
    AmdMemory,
    #[error("no program in it has loaded the limiter")]
    Unloaded,
    #[error("its limits were removed from the host, and cannot be put back: {0}")]
    Lost(String),
    #[error("it has the cards that its claim had for a pod that was deleted by force")]
    StaleClaim,
}

impl Lapse {
    fn remedy(&self) -> &'static str {
        match self {
            Self::Exempt => {
                "if that is not meant, take the namespace off the list and delete the pod"
            }
            Self::AmdMemory => {
                "watch its use in `aliquot top`, or give it a whole card or a partition"
            }
            Self::Unloaded => "a static or musl program cannot, so use an image with glibc",
            Self::Lost(_) | Self::StaleClaim => "delete the pod",
        }
    }

    /// The others are no news to the pod's owner.
    fn needs_event(&self) -> bool {
        !matches!(self, Self::Exempt | Self::AmdMemory)
    }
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

    /// What follows from the settings and the vendor alone.
    fn foreseen_lapse(&self, survey: &Survey, has_limiter: bool) -> Option<Lapse> {
        let is_exempt = survey.uncapped_namespaces.contains(&namespace(&self.pod.metadata));
        self.grants().iter().find_map(|Grant { id, share }| {
            let device = survey.gpus.iter().map(|gpu| &gpu.device).find(|it| it.id == *id)?;
            let has_part = share.memory < device.memory;
            match is_exempt && !has_limiter && (has_part || share.compute < Compute::WHOLE) {
                true => (!device.is_instance()).then_some(Lapse::Exempt),
                false => (has_part && device.vendor == Vendor::Amd).then_some(Lapse::AmdMemory),
            }
        })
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
        sleep(SURVEY_PERIOD).await;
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
        self.broken.retain(is_running);
        self.stale.retain(|id, _| is_running(id));
        self.told.retain(|uid| tenants.pods.contains_key(uid));

        let (mut found, mut lapses) = (Enforcement::default(), BTreeMap::<_, BTreeSet<_>>::new());
        for holder @ Holder { token, pod, container, .. } in &holders {
            let Some(id) = holder.running_id() else {
                self.explain_wait(agent, holder, &tenants, &survey).await;
                continue;
            };
            let inside = running.iter().filter(|it| it.cgroups.name(id));
            let seen = self.seen_lapse(agent, &files, holder, id, inside.collect()).await;
            let Some(lapse) =
                seen.or_else(|| holder.foreseen_lapse(&survey, files.has_limiter(token)))
            else {
                continue;
            };
            let told =
                files.directory(token).join(format!("{TOLD_PREFIX}{}-{container}", pod::uid(pod)));
            if lapse.needs_event() && !fs::read_to_string(&told).is_ok_and(|last| last == id) {
                let note = format!(
                    "container {container:?} is not held to its share, as {lapse}; {}",
                    lapse.remedy()
                );
                if warn(agent, pod, "GPUShareNotEnforced", &note).await {
                    _ = fs::write(&told, id);
                }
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
        inside: Vec<&Container>,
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
        self.loaded.extend(has_it.then(|| id.to_owned()));
        (!has_it).then_some(Lapse::Unloaded)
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
