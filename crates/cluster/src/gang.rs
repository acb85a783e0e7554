//! The pods that must start together, in every spelling that operators write.

use aliquot_model::request::constraints::BadAnnotation;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::{ApiResource, GroupVersionKind};
use serde_json::Value;

use crate::pod_spec::GROUP_NAME;

pub const NAME: &str = "aliquot.dev/gang";
pub const SIZE: &str = "aliquot.dev/gang-size";
/// The webhook copies Kubernetes' own reference into it, as the field differs by version.
pub const NATIVE: &str = "aliquot.dev/pod-group";
const COSCHEDULING_LABEL: &str = "scheduling.x-k8s.io/pod-group";
const VOLCANO_NAME: &str = "scheduling.volcano.sh/group-name";
const VOLCANO_SIZE: &str = "scheduling.volcano.sh/group-min-member";
const KUEUE_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
const KUEUE_SIZE: &str = "kueue.x-k8s.io/pod-group-total-count";

/// Those that do nothing unless they are on the pod itself.
pub const ANNOTATIONS: [&str; 3] = [NAME, SIZE, VOLCANO_SIZE];

/// kube-scheduler keeps a call open for each member, until the last has come.
pub const MAX_SIZE: usize = 10_000;

/// The kinds of object that hold a gang's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKind {
    Coscheduling,
    Volcano,
    Native,
    /// Kubernetes 1.35 has these in place of PodGroups.
    Workload,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    Given(usize),
    /// In the group of this kind and name, in the pod's namespace.
    Of(GroupKind, String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub name: String,
    pub size: Size,
}

impl GroupKind {
    pub const ALL: [Self; 4] = [Self::Coscheduling, Self::Volcano, Self::Native, Self::Workload];

    fn api(self) -> (&'static str, &'static [&'static str], &'static str) {
        match self {
            Self::Coscheduling => ("scheduling.x-k8s.io", &["v1alpha1"], "PodGroup"),
            Self::Volcano => ("scheduling.volcano.sh", &["v1beta1"], "PodGroup"),
            Self::Native => ("scheduling.k8s.io", &["v1", "v1beta1", "v1alpha2"], "PodGroup"),
            Self::Workload => ("scheduling.k8s.io", &["v1alpha1"], "Workload"),
        }
    }

    pub fn of(group: &str, kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| (it.api().0, it.api().2) == (group, kind))
    }

    /// One for each version that a cluster may serve.
    pub fn resources(self) -> impl Iterator<Item = ApiResource> {
        let (group, versions, kind) = self.api();
        versions
            .iter()
            .map(move |it| ApiResource::from_gvk(&GroupVersionKind::gvk(group, it, kind)))
    }

    /// As in `the PodGroup train (scheduling.volcano.sh)`.
    pub fn spell(self, name: &str) -> String {
        let (group, _, kind) = self.api();
        format!("the {kind} {name} ({group})")
    }

    /// The groups that an object of this kind defines, each with its size.
    pub fn sizes(self, name: &str, spec: &Value) -> Vec<(String, usize)> {
        let size = |count: &Value| count.as_u64().and_then(|it| it.try_into().ok()).unwrap_or(1);
        match self {
            Self::Coscheduling | Self::Volcano => vec![(name.to_owned(), size(&spec["minMember"]))],
            Self::Native => {
                vec![(name.to_owned(), size(&spec["schedulingPolicy"]["gang"]["minCount"]))]
            }
            Self::Workload => {
                let groups = spec["podGroups"].as_array().into_iter().flatten();
                let sized = |it: &Value| {
                    Some((
                        format!("{name}/{}", it["name"].as_str()?),
                        size(&it["policy"]["gang"]["minCount"]),
                    ))
                };
                groups.filter_map(sized).collect()
            }
        }
    }
}

/// The value of [`NATIVE`] for a pod's spec: `GROUP`, or `WORKLOAD/GROUP/REPLICA`.
pub fn native(spec: &Value) -> Option<String> {
    let by_workload = || {
        let part = |key: &str| spec["workloadRef"][key].as_str();
        let replica = part("podGroupReplicaKey").unwrap_or_default();
        Some(format!("{}/{}/{replica}", part("name")?, part("podGroup")?))
    };
    spec["schedulingGroup"]["podGroupName"].as_str().map(String::from).or_else(by_workload)
}

pub fn is_member(pod: &ObjectMeta) -> bool {
    matches!(read(pod), Ok(Some(_)))
}

pub fn read(pod: &ObjectMeta) -> Result<Option<Membership>, BadAnnotation> {
    let annotation =
        |key| Some(pod.annotations.as_ref()?.get(key)?.trim()).filter(|it| !it.is_empty());
    let label = |key| Some(pod.labels.as_ref()?.get(key)?.as_str()).filter(|it| !it.is_empty());
    let bad = |key: &str, cause: String| BadAnnotation { annotation: key.to_owned(), cause };
    let given = |name: &str, key: &'static str| {
        let text = annotation(key).unwrap_or_default();
        let size = text
            .parse()
            .ok()
            .filter(|it| (usize::from(key == SIZE)..=MAX_SIZE).contains(it))
            .ok_or_else(|| {
                bad(
                    key,
                    format!("{text:?} is not a number of pods; write 1 to {MAX_SIZE}, in quotes"),
                )
            })?;
        Ok(Some(Membership { name: name.to_owned(), size: Size::Given(size) }))
    };
    let of = |kind, name: &str, group: &str| {
        Ok(Some(Membership { name: name.to_owned(), size: Size::Of(kind, group.to_owned()) }))
    };
    let volcanos = annotation(GROUP_NAME).or(annotation(VOLCANO_NAME));
    let controller = || Some(crate::object::controller(pod)?.name.as_str());
    match (annotation(NAME), annotation(SIZE)) {
        (Some(name), Some(_)) => given(name, SIZE),
        (Some(_), None) => {
            Err(bad(NAME, format!("it needs {SIZE} beside it, with the number of pods")))
        }
        (None, Some(_)) => {
            Err(bad(SIZE, format!("it needs {NAME} beside it, with a name for the gang")))
        }
        _ if let Some(name) = annotation(NATIVE) => match name.rsplit_once('/') {
            Some((group, _)) => of(GroupKind::Workload, name.trim_end_matches('/'), group),
            None => of(GroupKind::Native, name, name),
        },
        _ if let Some(name) = label(COSCHEDULING_LABEL) => of(GroupKind::Coscheduling, name, name),
        _ if let Some(name) = annotation(VOLCANO_SIZE).and(volcanos.or_else(controller)) => {
            given(name, VOLCANO_SIZE)
        }
        _ if let Some(name) = volcanos => of(GroupKind::Volcano, name, name),
        _ if let Some(name) = annotation(KUEUE_SIZE).and(label(KUEUE_LABEL)) => {
            given(name, KUEUE_SIZE)
        }
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn size(metadata: Value) -> Result<Option<(String, Size)>, String> {
        let membership = read(&from_value(metadata).unwrap()).map_err(|it| it.to_string())?;
        Ok(membership.map(|it| (it.name, it.size)))
    }

    #[test]
    fn every_spelling_names_a_gang_and_where_its_size_is() {
        let owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "g", "uid": "1", "controller": true}]);
        let by_field = native(&json!({"schedulingGroup": {"podGroupName": "g"}}));
        let cases = [
            (json!({"annotations": {NAME: "g", SIZE: " 4 "}}), Size::Given(4)),
            (
                json!({"labels": {COSCHEDULING_LABEL: "g"}}),
                Size::Of(GroupKind::Coscheduling, "g".into()),
            ),
            (json!({"annotations": {GROUP_NAME: "g"}}), Size::Of(GroupKind::Volcano, "g".into())),
            (json!({"annotations": {VOLCANO_NAME: "g", VOLCANO_SIZE: "3"}}), Size::Given(3)),
            (json!({"annotations": {VOLCANO_SIZE: "3"}, "ownerReferences": owner}), Size::Given(3)),
            (
                json!({"labels": {KUEUE_LABEL: "g"}, "annotations": {KUEUE_SIZE: "2"}}),
                Size::Given(2),
            ),
            (json!({"annotations": {NATIVE: by_field}}), Size::Of(GroupKind::Native, "g".into())),
        ];
        for (metadata, expected) in cases {
            assert_eq!(size(metadata), Ok(Some(("g".into(), expected))));
        }
        assert_eq!(
            size(json!({"ownerReferences": owner})),
            Ok(None),
            "an owner alone makes no gang"
        );
    }

    #[test]
    fn each_replica_of_a_workloads_group_is_a_gang_of_that_groups_size() {
        let spec =
            json!({"workloadRef": {"name": "w", "podGroup": "workers", "podGroupReplicaKey": "7"}});
        let (name, size) = size(json!({"annotations": {NATIVE: native(&spec)}})).unwrap().unwrap();
        let groups =
            json!({"podGroups": [{"name": "workers", "policy": {"gang": {"minCount": 5}}}]});
        assert_eq!(
            (&*name, size),
            ("w/workers/7", Size::Of(GroupKind::Workload, "w/workers".into()))
        );
        assert_eq!(GroupKind::Workload.sizes("w", &groups), [("w/workers".to_owned(), 5)]);
    }

    #[test]
    fn half_a_declaration_is_refused_with_what_it_lacks() {
        for (annotations, remedy) in [
            (json!({NAME: "g"}), SIZE),
            (json!({SIZE: "2"}), "a name for the gang"),
            (json!({NAME: "g", SIZE: "four"}), "write 1 to 10000"),
            (json!({NAME: "g", SIZE: "0"}), "write 1 to 10000"),
            (json!({NAME: "g", SIZE: "10001"}), "write 1 to 10000"),
        ] {
            let refusal = size(json!({"annotations": annotations})).unwrap_err();
            assert!(refusal.contains(remedy), "{refusal}");
        }
    }
}
