//! A pod's priority and its gang, which objects other than the pod define.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::gang::{GroupKind, Membership, Size};
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::ResourceExt;
use serde_json::Value;

/// Every cluster has these.
const SYSTEM_CLASSES: [(&str, i32); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub priority: i32,
    pub never_preempts: bool,
    /// Its name and its size, which is more than one.
    pub gang: Option<(String, usize)>,
}

/// What a pod's own manifest says of it.
#[derive(Clone)]
pub struct Claimed {
    priority: Option<i32>,
    class: Option<String>,
    policy: Option<String>,
    pub gang: Option<Membership>,
}

impl Claimed {
    pub fn new(spec: &PodSpec, gang: Option<Membership>) -> Self {
        let class = spec.priority_class_name.clone().filter(|it| !it.is_empty());
        Self { priority: spec.priority, class, policy: spec.preemption_policy.clone(), gang }
    }
}

#[derive(Clone, Default)]
pub struct Definitions {
    classes: BTreeMap<String, PriorityClass>,
    /// By namespace, kind and name.
    sizes: BTreeMap<(String, GroupKind, String), usize>,
}

impl Definitions {
    pub fn add_class(&mut self, class: PriorityClass) {
        self.classes.insert(class.name_any(), class);
    }

    pub fn add_group(&mut self, kind: GroupKind, (namespace, name): (&str, &str), spec: &Value) {
        let sizes = kind.sizes(name, spec).into_iter();
        self.sizes.extend(sizes.map(|(name, size)| ((namespace.to_owned(), kind, name), size)));
    }

    pub(crate) fn resolve(
        &self,
        namespace: &str,
        claimed: &Claimed,
        notes: &mut BTreeSet<String>,
    ) -> Standing {
        let class = match &claimed.class {
            Some(name) => self.classes.get(name),
            None => self
                .classes
                .values()
                .filter(|it| it.global_default == Some(true))
                .min_by_key(|it| it.value),
        };
        let built_in =
            SYSTEM_CLASSES.iter().find(|(name, _)| claimed.class.as_deref() == Some(name));
        let priority = claimed.priority.or(class.map(|it| it.value)).or(built_in.map(|it| it.1));
        let unknown = claimed.class.iter().filter(|_| priority.is_none());
        notes.extend(unknown.map(|name| {
            format!("the input has no PriorityClass {name}, so its pods have priority 0")
        }));
        let policy =
            claimed.policy.as_deref().or(class.and_then(|it| it.preemption_policy.as_deref()));
        let sized = |Membership { name, size }: &Membership| {
            let size = match size {
                Size::Given(size) => Some(*size),
                Size::Of(kind, group) => {
                    self.sizes.get(&(namespace.to_owned(), *kind, group.clone())).copied().or_else(
                        || {
                            notes.insert(format!(
                                "the input lacks {}, so its pods are placed one by one",
                                kind.spell(group)
                            ));
                            None
                        },
                    )
                }
            };
            Some((name.clone(), size.filter(|it| *it > 1)?))
        };
        let gang = claimed.gang.as_ref().and_then(sized);
        Standing { priority: priority.unwrap_or(0), never_preempts: policy == Some("Never"), gang }
    }
}
