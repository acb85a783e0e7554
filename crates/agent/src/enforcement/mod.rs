//! Looks into the running containers: puts back the limits that the host has lost, adds the kernel's
//! caps, and finds what holds each share, and the cards that nobody asked for.

pub mod claims;
pub mod idle;
pub mod kernel_cap;
pub mod unenforced;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;

use aliquot_cluster::object::namespace;
use aliquot_cluster::{claim, elastic, pod, pod_spec};
use aliquot_model::{Check, Claim, Enforcer, Finding, Grant, LiveUsage, Uid};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use unenforced::Unenforced;

use crate::container::files::Files;
use crate::container::limiter::{self, PRELOAD_PATH};
use crate::container::running::{self, Container};
use crate::container::{Token, ffi};
use crate::context::Agent;
use crate::discovery::hardware::Hardware;
use crate::node_pods::NodePods;
use crate::publish::events::warn;
use crate::reconcile::state::Inspection;

/// Such a file has the id that a container's pod was last told of, so that a new agent repeats no event.
const TOLD_PREFIX: &str = "inspected-";

/// One container's cards, by slots or by one claim.
struct GpuUser<'a> {
    token: &'a Token,
    pod: &'a Pod,
    container: &'a str,
    claim: Option<&'a Claim>,
}

impl GpuUser<'_> {
    fn running_id(&self) -> Option<&str> {
        let own = pod::statuses(self.pod).find(|it| it.name == self.container)?;
        own.state.as_ref()?.running.as_ref()?;
        Some(own.container_id.as_ref()?.split_once("://")?.1)
    }

    fn grants(&self) -> Vec<Grant> {
        let assigned = || pod::assignment(self.pod)?.ok()?.containers.remove(self.container);
        self.claim.map(|it| it.grants(None)).or_else(assigned).unwrap_or_default()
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

fn users(node_pods: &NodePods) -> Vec<GpuUser<'_>> {
    let by_slots = node_pods.own().map(|it| GpuUser {
        token: &it.token,
        pod: &node_pods.pods[&it.pod],
        container: &it.container,
        claim: None,
    });
    let by_claims = node_pods.claimants().flat_map(|(token, claim, pod)| {
        let uses = claim::uses_of(pod, claim).into_iter();
        uses.map(move |it| GpuUser { token, pod, container: it.container, claim: Some(claim) })
    });
    by_slots.chain(by_claims).collect()
}

/// What need not be looked at again.
#[derive(Default)]
pub struct Inspector {
    /// The ids of the containers in which the limiter was seen.
    loaded: HashSet<String>,
    /// Those of the containers that the kernel caps, each with the MiB of its cards.
    capped: HashMap<String, Vec<u64>>,
    /// Those of the containers whose limits could not be put back at the last try.
    broken: HashSet<String>,
    /// By container id, whether its claim was prepared for an earlier allocation.
    stale: HashMap<String, bool>,
    /// The pods that were told why their claim keeps them from starting.
    told: HashSet<Uid>,
}

impl Inspector {
    pub async fn inspect(
        &mut self,
        agent: &Agent,
        node_pods: &NodePods,
        hardware: &Hardware,
    ) -> Inspection {
        let Some(runtime) = hardware.runtime.as_ref().filter(|_| !hardware.gpus.is_empty()) else {
            return Inspection::default();
        };
        let (files, users) = (Files::new(&agent.options.host, runtime), users(node_pods));
        let running = running::running(&agent.options.host);
        let is_running = |id: &String| users.iter().any(|it| it.running_id() == Some(id));
        self.loaded.retain(is_running);
        self.capped.retain(|id, _| is_running(id));
        self.broken.retain(is_running);
        self.stale.retain(|id, _| is_running(id));
        self.told.retain(|uid| node_pods.pods.contains_key(uid));

        let (mut found, mut causes) = (LiveUsage::default(), BTreeMap::<_, BTreeSet<_>>::new());
        let mut has_live_limiter = BTreeMap::new();
        for user @ GpuUser { pod, container, .. } in &users {
            let Some(id) = user.running_id() else {
                self.explain_wait(agent, user, node_pods, hardware).await;
                continue;
            };
            let inside: Vec<_> = running.iter().filter(|it| it.cgroups.name(id)).collect();
            let mut cause = self.inspect_one(agent, &files, user, (id, &inside), hardware).await;
            let mut held_by = Vec::new();
            if let Some(limits) = files.limits(user.token).filter(|_| files.has_limiter(user.token))
            {
                let caps: Vec<_> = limits.cards.iter().map(|it| it.most_mib()).collect();
                if let Some(first) = inside.first().filter(|_| self.capped.get(id) != Some(&caps)) {
                    let wanted = (&limits, self.capped.contains_key(id));
                    match kernel_cap::cap(agent, (&first.processes[0], id), wanted, hardware).await
                    {
                        Ok(()) => _ = self.capped.insert(id.to_owned(), caps),
                        Err(error) => tracing::debug!(id, "the kernel caps no memory: {error:#}"),
                    }
                }
                if self.loaded.contains(id) || cause.is_some() {
                    let is_live = cause.is_none() && inside.iter().any(|it| it.mounts.is_live);
                    has_live_limiter.insert(user.token.clone(), is_live);
                }
                if elastic::memory_limit(&pod.metadata).is_ok_and(|it| it.is_some())
                    && !hardware.allows_burst(&namespace(&pod.metadata))
                {
                    let note = format!(
                        "is held to its share despite {}, as its namespace may not burst",
                        elastic::MEMORY_LIMIT
                    );
                    user.tell(agent, &files, "burst-", ("GPUBurstForbidden", note)).await;
                }
                held_by.extend(self.capped.contains_key(id).then_some(Enforcer::Kernel));
                held_by.extend(
                    (self.loaded.contains(id) && cause.is_none()).then_some(Enforcer::Limiter),
                );
                // AMD's compute units are in the environment too.
                let is_only_memory = limits
                    .cards
                    .iter()
                    .all(|it| it.compute_thousandths == 0 || it.compute_units.is_some());
                cause.take_if(|it| {
                    it.is_of_limiter() && self.capped.contains_key(id) && is_only_memory
                });
            } else if !files.has_limiter(user.token) && hardware.needs_limiter(&user.grants()) {
                let is_exempt = hardware.uncapped_namespaces.contains(&namespace(&pod.metadata));
                cause = cause.or(is_exempt.then_some(Unenforced::Exempt));
            }
            if !held_by.is_empty() {
                found
                    .held_by
                    .entry(pod::uid(pod))
                    .or_default()
                    .insert(container.to_string(), held_by);
            }
            let Some(cause) = cause else { continue };
            if cause.needs_event() {
                let note = format!("is not held to its share, as {cause}; {}", cause.remedy());
                user.tell(agent, &files, "", ("GPUShareNotEnforced", note)).await;
            }
            found
                .unenforced
                .entry(pod::uid(pod))
                .or_default()
                .insert(container.to_string(), cause.to_string());
            causes.entry(cause).or_default().insert(qualified(pod));
        }
        for (why, pods) in causes {
            let cause =
                format!("a container of {} is not held to its share, as {why}", listed(&pods));
            found.findings.push(Check::Unenforced.warning(cause, why.remedy()));
        }
        found.findings.extend(uninvited(agent, node_pods, &running));
        found.findings.extend(claims::mend_records(agent, &files, node_pods, hardware).await);
        Inspection { found, has_live_limiter, idle: BTreeSet::new() }
    }

    async fn inspect_one(
        &mut self,
        agent: &Agent,
        files: &Files<'_>,
        user: &GpuUser<'_>,
        (id, inside): (&str, &[&Container]),
        hardware: &Hardware,
    ) -> Option<Unenforced> {
        let own = |it: &&&Container| it.mounts.token.as_ref() == Some(user.token);
        for Container { processes, .. } in
            inside.iter().filter(own).filter(|it| it.mounts.is_broken)
        {
            let mounts = files.mounts(user.token);
            match mounts.and_then(|all| ffi::mount_again(&agent.options.host, &processes[0], &all))
            {
                Ok(()) => {
                    tracing::info!(pod = qualified(user.pod), "put a container's limits back");
                    self.broken.remove(id);
                }
                // The files may be yet to be written again.
                Err(_) if self.broken.insert(id.to_owned()) => {}
                Err(error) => return Some(Unenforced::Lost(error.to_string())),
            }
        }
        if let Some(claim) = user.claim.filter(|_| !self.stale.contains_key(id)) {
            self.stale.extend(
                claims::is_stale(agent, claim, hardware).await.map(|it| (id.to_owned(), it)),
            );
        }
        if self.stale.get(id) == Some(&true) {
            return Some(Unenforced::StaleClaim);
        }
        if !files.has_limiter(user.token) || self.loaded.contains(id) {
            return None;
        }
        let has_it = inside.iter().filter_map(|it| it.has_limiter()).max()?;
        if !has_it {
            let is_delivered = inside.iter().any(|it| it.mounts.preloads);
            return Some(if is_delivered { Unenforced::Unloaded } else { Unenforced::Undelivered });
        }
        self.loaded.insert(id.to_owned());
        let value =
            inside.iter().filter(own).find_map(|it| limiter::hidden_preloads(&it.processes[0]))?;
        let note = format!(
            "has the limiter's {PRELOAD_PATH} in place of its image's; to load those libraries too, set LD_PRELOAD to {value:?} in its env"
        );
        user.tell(agent, files, "preload-", ("GPUPreloadHidden", note)).await;
        None
    }

    /// The kubelet does not ask about a claim that it has prepared for another pod. The runtime
    /// then fails the container, and does not say why.
    async fn explain_wait(
        &mut self,
        agent: &Agent,
        user: &GpuUser<'_>,
        node_pods: &NodePods,
        hardware: &Hardware,
    ) {
        let (uid, claim) = (pod::uid(user.pod), user.claim);
        let misuse = claim.filter(|_| !self.told.contains(&uid)).and_then(|it| {
            crate::reconcile::claims::check_use(user.pod, it, node_pods, hardware).err()
        });
        if let Some(misuse) = misuse
            && warn(agent, user.pod, "GPUClaimMisused", &misuse.to_string()).await
        {
            self.told.insert(uid);
        }
    }
}

fn qualified(pod: &Pod) -> String {
    format!("{}/{}", namespace(&pod.metadata), pod.name_any())
}

fn listed(pods: &BTreeSet<String>) -> String {
    aliquot_cluster::object::abridged(&Vec::from_iter(pods), 3)
}

/// The pods that were made before the webhook could hide the cards from them, or while it was away.
fn uninvited(agent: &Agent, node_pods: &NodePods, running: &[Container]) -> Option<Finding> {
    let is_entitled = |pod: &Pod| {
        agent.options.rules.config.monitor_namespaces.contains(&namespace(&pod.metadata))
            || pod.spec.iter().flat_map(pod_spec::members).any(|it| it.is_privileged())
            || node_pods.foreign().any(|it| it.pod == pod::uid(pod))
    };
    let with_no_limits = running.iter().filter(|it| it.mounts.token.is_none());
    let owned = with_no_limits.filter_map(|it| {
        Some((it, node_pods.pods.iter().find(|(uid, _)| it.cgroups.are_of(uid))?.1))
    });
    let pods: BTreeSet<_> = owned
        .filter(|(it, pod)| !is_entitled(pod) && it.has_nvidia_card())
        .map(|(_, pod)| qualified(pod))
        .collect();
    let cause = format!("a container of {} asks for no GPU, and can open one", listed(&pods));
    let remedy = "delete the pod, so that the webhook hides the cards from the next; list a monitor's namespace in nvidia.monitorNamespaces";
    (!pods.is_empty()).then(|| Check::VisibleDevices.warning(cause, remedy))
}
