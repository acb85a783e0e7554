//! Keeps the cards from the containers that ask for none.
//!
//! NVIDIA's runtime gives a container whatever cards `NVIDIA_VISIBLE_DEVICES` names, and every
//! CUDA image names all. Only a pod's own variable overrides an image's.

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::names::VISIBLE_DEVICES;
use aliquot_cluster::{node, pod_spec};
use k8s_openapi::api::core::v1::{EnvVar, Node, PodSpec};

use super::verdict::Verdict;

/// Removes a container's own values. Returns the one to add, unless the agent gives it one, as
/// it does where the container `has_cards`.
pub fn take_over(
    (name, pointer): (&str, &str),
    env: Option<&[EnvVar]>,
    has_cards: bool,
    verdict: &mut Verdict,
) -> Option<(&'static str, String)> {
    let (list, mut needs_void) = (format!("{pointer}/env"), !has_cards);
    let variables = env.unwrap_or_default().iter().enumerate().rev();
    for (at, variable) in variables.filter(|(_, variable)| variable.name == VISIBLE_DEVICES) {
        // With `none` it has the driver's files, and no card.
        if needs_void && matches!(variable.value.as_deref(), Some("void" | "none")) {
            needs_void = false;
            continue;
        }
        verdict.remove(&list, &at.to_string());
        verdict.warnings.push(match has_cards {
            true => format!("container {name:?}: its {VISIBLE_DEVICES} is removed, as Aliquot chooses the cards"),
            false => format!("container {name:?}: its {VISIBLE_DEVICES} is removed, as it asks for no GPU; add nvidia.com/gpu to its limits"),
        });
    }
    needs_void.then(|| (VISIBLE_DEVICES, "void".to_owned()))
}

/// The one node that a pod can run on, by its own name for it or by a DaemonSet's.
pub fn pinned_node(spec: &PodSpec) -> Option<&str> {
    let by_affinity = || {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
        let named = required.node_selector_terms.iter().map(|term| {
            let mut fields = term.match_fields.iter().flatten();
            match fields
                .find(|it| it.key == "metadata.name" && it.operator == "In")?
                .values
                .as_deref()?
            {
                [only] => Some(only.as_str()),
                _ => None,
            }
        });
        named.reduce(|one, other| one.filter(|_| one == other))?
    };
    spec.node_name.as_deref().filter(|it| !it.is_empty()).or_else(by_affinity)
}

/// Whether a device plugin that serves `resource` may hand out NVIDIA's cards by the variable.
fn gives_cards(dialects: &Dialects, resource: &str) -> bool {
    let is_other_vendors = ["amd.com/", "intel.com/"].iter().any(|it| resource.contains(it));
    let is_other_stacks = ["gpu", "vcuda"].iter().any(|it| resource.contains(it));
    !is_other_vendors && (dialects.is_count(resource) || is_other_stacks && !dialects.has(resource))
}

/// `node` is the pod's [`pinned_node`]. `debuggers` is how many ephemeral containers it had
/// before, if this is the addition of more.
pub fn hide_cards(
    dialects: &Dialects,
    spec: &PodSpec,
    node: Option<&Node>,
    debuggers: Option<usize>,
) -> Verdict {
    let mut verdict = Verdict::default();
    let offered =
        || node.iter().flat_map(|it| &it.status).flat_map(|it| it.capacity.iter().flatten());
    let is_other_stacks = node.is_some_and(|it| !node::has_inventory(&it.metadata))
        && offered().any(|(resource, amount)| gives_cards(dialects, resource) && amount.0 != "0");
    if is_other_stacks || pod_spec::members(spec).any(|it| it.is_privileged()) {
        return verdict;
    }
    let mut hide = |name: &str, pointer: String, env: Option<&[EnvVar]>| {
        let void = take_over((name, &pointer), env, false, &mut verdict);
        verdict.add_variables(&pointer, env, void);
    };
    if let Some(earlier) = debuggers {
        for (at, it) in spec.ephemeral_containers.iter().flatten().enumerate().skip(earlier) {
            hide(&it.name, format!("/spec/ephemeralContainers/{at}"), it.env.as_deref());
        }
        return verdict;
    }
    // A scheduler sends a pod only where its resources are. A kubelet passes over those it lacks.
    let is_served = |resource: &str| {
        gives_cards(dialects, resource)
            && (spec.node_name.as_deref().is_none_or(str::is_empty)
                || offered().any(|it| it.0 == resource))
    };
    for member in pod_spec::members(spec).filter(|it| !it.extended_resources().any(is_served)) {
        hide(&member.container.name, member.pointer(), member.container.env.as_deref());
    }
    verdict
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The pod's spec as it is stored.
    fn hidden(spec: Value, node: Option<Value>, debuggers: Option<usize>) -> Value {
        let node: Option<Node> = node.map(|it| from_value(it).unwrap());
        let parsed = from_value(spec.clone()).unwrap();
        let verdict = hide_cards(&Dialects::default(), &parsed, node.as_ref(), debuggers);
        let mut pod = json!({"spec": spec});
        json_patch::patch(&mut pod, &verdict.patch).unwrap();
        pod["spec"].take()
    }

    fn void() -> Value {
        json!([{"name": VISIBLE_DEVICES, "value": "void"}])
    }

    fn node(annotation: &str, resource: &str) -> Option<Value> {
        Some(
            json!({"metadata": {"annotations": {annotation: ""}}, "status": {"capacity": {resource: "8"}}}),
        )
    }

    #[test]
    fn only_a_container_that_a_plugin_will_serve_keeps_the_variable() {
        let (ours, theirs) =
            (node("aliquot.dev/inventory", "nvidia.com/gpu"), node("note", "nvidia.com/gpu"));
        let cases = [
            ("cpu", &None, true),
            ("nvidia.com/gpumem", &None, true),
            ("amd.com/gpu", &None, true),
            ("nvidia.com/hostdev", &None, true),
            ("nvidia.com/gpu", &None, false),
            ("aliyun.com/gpu-mem", &None, false),
            ("nvidia.com/gpu", &ours, false),
            ("nvidia.com/gpu.shared", &ours, true),
            ("nvidia.com/mig-1g.5gb", &ours, true),
            ("cpu", &theirs, false),
            ("cpu", &node("not-served-yet", "cpu"), true),
        ];
        for (resource, node, is_hidden) in cases {
            let main = json!({"name": "main", "resources": {"limits": {resource: "1"}}});
            let spec = json!({"nodeName": node.as_ref().map(|_| "ash"), "containers": [main]});
            let env = hidden(spec, node.clone(), None)["containers"][0]["env"].take();
            assert_eq!(env == void(), is_hidden, "{resource} on {node:?}");
        }
    }

    #[test]
    fn a_pods_own_value_goes_unless_the_pod_is_privileged() {
        let greedy =
            json!({"name": "main", "env": [void()[0], {"name": VISIBLE_DEVICES, "value": "all"}]});
        let once = hidden(
            json!({"initContainers": [{"name": "first"}], "containers": [greedy]}),
            None,
            None,
        );
        assert_eq!(
            [&once["initContainers"][0]["env"], &once["containers"][0]["env"]],
            [&void(); 2]
        );
        assert_eq!(hidden(once.clone(), None, None), once);
        let privileged = json!({"containers": [greedy, {"name": "root", "securityContext": {"privileged": true}}]});
        assert_eq!(hidden(privileged.clone(), None, None), privileged);
    }

    #[test]
    fn only_a_new_debug_container_is_changed() {
        let spec = json!({"containers": [{"name": "main"}], "ephemeralContainers": [{"name": "old"}, {"name": "new"}]});
        let mut expected = spec.clone();
        expected["ephemeralContainers"][1]["env"] = void();
        assert_eq!(hidden(spec, None, Some(1)), expected);
    }

    #[test]
    fn a_pod_is_pinned_only_if_every_term_names_the_same_node() {
        let pinned = |terms: &[&[&str]]| {
            let term = |names| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": names}]});
            let required = json!({"nodeSelectorTerms": terms.iter().map(term).collect::<Vec<_>>()});
            let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
            pinned_node(&from_value(json!({"containers": [], "affinity": affinity})).unwrap())
                .is_some()
        };
        assert!(pinned(&[&["ash"]]) && pinned(&[&["ash"], &["ash"]]));
        assert!(!pinned(&[&["ash", "elm"]]) && !pinned(&[&["ash"], &["elm"]]) && !pinned(&[]));
    }
}
