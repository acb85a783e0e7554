//! `plan` and the real kube-scheduler agree on which nodes may take a pod.
//!
//! Each node's one card is unhealthy, with the node's name as the reason. So no pod is ever placed,
//! and its refusal names just those nodes that kube-scheduler has passed on to Aliquot.

use std::collections::BTreeSet;
use std::sync::Arc;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::fixtures::cards;
use aliquot_model::{Inventory, Problem, Record};
use aliquot_plan::{Question, Readings};
use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};
use xtask::shell::Run;

use crate::pods;
use crate::testbed::{Testbed, one_card, setup};

const ROUNDS: usize = 5;
const CASES_A_ROUND: usize = 100;
const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
const TOPOLOGIES: [&str; 3] = ["kubernetes.io/hostname", "zone", "rack"];
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

struct Dice(Rng);

impl Dice {
    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        self.0.choice(all).unwrap().clone()
    }

    /// Once in so many times, and else null.
    fn seldom(&mut self, times: u8, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.0.u8(..times) == 0 { make(self) } else { Value::Null }
    }

    fn few(&mut self, make: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.0.u8(1..=2)).map(|_| make(self)).collect()
    }

    fn node(&mut self, name: &str) -> Value {
        let mut inventory = cards(&[1000]);
        inventory.devices[0].fail(Problem::without_remedy(format!("<{name}>")));
        let labels = json!({TOPOLOGIES[0]: name, "zone": self.pick(&[Some("a"), Some("b"), Some("c"), Some("a"), None]),
            "rack": self.pick(&[Some("1"), Some("2"), Some("3"), Some("4"), None])});
        let taints = self.seldom(4, |it| json!([{"key": it.pick(&["gpu", "spot"]), "value": it.pick(&["", "yes"]), "effect": it.pick(&EFFECTS)}]));
        let capacity = json!({"cpu": self.pick(&[8, 16, 64]), "memory": self.pick(&["16Gi", "64Gi"]), "pods": self.pick(&[3, 110, 110, 110]),
            "ephemeral-storage": self.pick(&["5Gi", "99Gi"]), "hugepages-2Mi": self.pick(&[None, Some("1Gi")]),
            "example.com/nic": self.pick(&[None, Some(2)]), "nvidia.com/gpu": 10});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels, "annotations": {Inventory::NAME: inventory.encode()}},
            "spec": {"taints": taints, "unschedulable": self.0.u8(..12) == 0}, "status": {"capacity": capacity}})
    }

    fn selector(&mut self) -> Value {
        let app = self.pick(&["web", "db", "job"]);
        match self.0.u8(..12) {
            0 => json!({}),
            1 => {
                json!({"matchExpressions": [{"key": "app", "operator": self.pick(&["In", "NotIn"]), "values": [app, "web"]}]})
            }
            2 => {
                json!({"matchExpressions": [{"key": "tier", "operator": self.pick(&["Exists", "DoesNotExist"])}]})
            }
            3 | 4 => json!({"matchLabels": {"tier": self.pick(&["1", "2"])}}),
            _ => json!({"matchLabels": {"app": app}}),
        }
    }

    fn term(&mut self) -> Value {
        let mut term = json!({"topologyKey": self.pick(&TOPOLOGIES), "labelSelector": self.selector(),
            "namespaces": self.seldom(4, |it| it.few(|it| it.pick(&NAMESPACES).into())),
            "namespaceSelector": self.seldom(3, |it| it.pick(&[json!({}), json!({"matchLabels": {"warm": "true"}})]))});
        term[self.pick(&["matchLabelKeys", "mismatchLabelKeys"])] =
            self.seldom(5, |_| json!(["release"]));
        term
    }

    fn terms(&mut self, times: u8) -> Value {
        json!({"requiredDuringSchedulingIgnoredDuringExecution": self.seldom(times, |it| it.few(Self::term)),
            "preferredDuringSchedulingIgnoredDuringExecution": self.seldom(9, |it| json!([{"weight": 5, "podAffinityTerm": it.term()}]))})
    }

    fn spreads(&mut self) -> Value {
        let (first, count) = (self.0.usize(..3), self.0.usize(1..=2));
        let spread = |at: usize| {
            let is_hard = self.0.u8(..5) > 0;
            json!({"topologyKey": TOPOLOGIES[at % 3], "maxSkew": self.pick(&[1, 1, 2]), "labelSelector": self.selector(),
                "whenUnsatisfiable": if is_hard { "DoNotSchedule" } else { "ScheduleAnyway" },
                "minDomains": self.seldom(4, |it| json!(is_hard.then(|| it.0.u8(2..6)))), "matchLabelKeys": self.seldom(5, |_| json!(["release"])),
                "nodeAffinityPolicy": self.pick(&[None, Some("Ignore")]), "nodeTaintsPolicy": self.pick(&[None, Some("Honor")])})
        };
        (first..first + count).map(spread).collect()
    }

    fn node_term(&mut self) -> Value {
        let expression = |it: &mut Self| match it.0.u8(..3) {
            0 => {
                json!({"key": "zone", "operator": it.pick(&["In", "NotIn"]), "values": ["a", it.pick(&["b", "c"])]})
            }
            1 => {
                json!({"key": "rack", "operator": it.pick(&["Gt", "Lt"]), "values": [it.pick(&["2", "3"])]})
            }
            _ => {
                json!({"key": it.pick(&["zone", "rack"]), "operator": it.pick(&["Exists", "Exists", "DoesNotExist"])})
            }
        };
        json!({"matchExpressions": self.few(expression),
            "matchFields": self.seldom(4, |it| json!([{"key": "metadata.name", "operator": "NotIn", "values": [format!("n{}", it.0.u8(..8))]}]))})
    }

    fn container(&mut self, name: &str, is_on_host: bool) -> Value {
        let requests = json!({"cpu": self.pick(&["100m", "1", "3"]), "memory": self.pick(&["100Mi", "4Gi"]),
            "ephemeral-storage": self.seldom(9, |_| json!("4Gi"))});
        let limits = json!({"example.com/nic": self.seldom(14, |_| json!(1)), "hugepages-2Mi": self.seldom(20, |_| json!("512Mi"))});
        let number = self.pick(&[8000, 8001]) + 10 * name.len();
        let port = json!({"containerPort": number, "hostPort": (!is_on_host).then_some(number),
            "protocol": self.pick(&[None, None, Some("UDP")]), "hostIP": self.pick(&[None, Some("10.0.0.1"), Some("10.0.0.2")])});
        json!({"name": name, "image": "none", "resources": {"requests": requests, "limits": limits}, "ports": self.seldom(3, |_| json!([port]))})
    }

    /// A resident has a node, and has fewer demands.
    fn pod(&mut self, name: &str, node: Option<&str>) -> Value {
        let (is_on_host, times) = (self.0.u8(..8) == 0, if node.is_some() { 16 } else { 4 });
        let mut main = self.container("main", is_on_host);
        main["resources"]["limits"]["nvidia.com/gpu"] = json!(node.is_none().then_some(1));
        let mut init = self.container("first", is_on_host);
        init["restartPolicy"] = self.seldom(2, |_| json!("Always"));
        let toleration = |it: &mut Self| match it.0.u8(..4) {
            0 => json!({"operator": "Exists", "effect": it.pick(&["", "NoSchedule"])}),
            1 => json!({"key": it.pick(&["gpu", "spot"]), "value": it.pick(&["", "yes"])}),
            _ => {
                json!({"key": it.pick(&["gpu", "spot"]), "operator": "Exists", "effect": it.pick(&["", "NoSchedule", "NoExecute"])})
            }
        };
        let required = self.seldom(4, |it| json!({"nodeSelectorTerms": it.few(Self::node_term)}));
        let spec = json!({"nodeName": node, "hostNetwork": is_on_host, "containers": [main], "initContainers": self.seldom(3, |_| json!([init])),
            "resources": self.seldom(12, |it| json!({it.pick(&["requests", "limits"]): {"cpu": 7}})),
            "nodeSelector": self.seldom(8, |it| json!({"zone": it.pick(&["a", "b"])})),
            "tolerations": if node.is_some() { json!([{"operator": "Exists"}]) } else { self.seldom(2, |it| it.few(toleration)) },
            "topologySpreadConstraints": self.seldom(3, Self::spreads),
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required},
                "podAffinity": self.terms(times), "podAntiAffinity": self.terms(times)}});
        let labels = json!({"app": self.pick(&["web", "db", "job"]), "tier": self.pick(&[None, Some("1"), Some("2")]), "release": self.pick(&["x", "y"])});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": self.pick(&NAMESPACES), "labels": labels}, "spec": spec})
    }
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|it| !it.1.is_null())
            .map(|(key, it)| (key, without_nulls(it)))
            .collect(),
        other => other,
    }
}

fn create(testbed: &Testbed, objects: &[Value]) {
    let mut kubectl = testbed.command("kubectl");
    kubectl
        .args(["create", "--validate=false", "-f", "-"])
        .feed(&pods::list(objects))
        .unwrap()
        .read()
        .unwrap();
}

fn all<T: DeserializeOwned>(testbed: &Testbed, words: &[&str]) -> Vec<Arc<T>> {
    from_value(testbed.get(words).unwrap()["items"].take()).unwrap()
}

fn named_in(text: &str) -> impl Iterator<Item = String> {
    text.split('<').skip(1).filter_map(|it| Some(it.split_once('>')?.0.to_owned()))
}

#[test]
fn plan_and_kube_scheduler_open_the_same_nodes_to_five_hundred_random_pods() {
    let (testbed, dice) =
        (Testbed::without_node(&setup(one_card(1000))), &mut Dice(Rng::with_seed(1)));
    testbed.kubectl(&["delete", "node", "ash"]).unwrap();
    let namespace = |name: &str| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"warm": (name == "red").to_string()}}});
    create(&testbed, &NAMESPACES.map(namespace));
    for name in NAMESPACES {
        testbed
            .until("its account", || {
                testbed.kubectl(&["get", "serviceaccount", "default", "-n", name]).map(Some)
            })
            .unwrap();
    }
    let mut sizes = BTreeSet::new();
    for round in 0..ROUNDS {
        // The cluster grows with each round.
        let count = 8 + 3 * round;
        let nodes = (if round == 0 { 0 } else { count - 3 }..count)
            .map(|at| without_nulls(dice.node(&format!("n{at}"))));
        create(&testbed, &Vec::from_iter(nodes));
        let resident = |at: usize| {
            let node = format!("n{}", dice.0.usize(..count));
            let mut pod = without_nulls(dice.pod(&format!("resident-{round}-{at}"), Some(&node)));
            pod["metadata"]["labels"]["leaves"] = json!(at.is_multiple_of(4).to_string());
            pod
        };
        create(&testbed, &Vec::from_iter((0..12).map(resident)));
        // With no kubelet they never end.
        testbed.kubectl(&["delete", "pods", "-A", "-l=leaves=true", "--wait=false"]).unwrap();
        let mut snapshot = Snapshot::new(
            all(&testbed, &["nodes"]),
            all(&testbed, &["pods", "-A", "-l=leaves"]),
            Vec::new(),
            Vec::new(),
        );
        snapshot.namespaces = all(&testbed, &["namespaces"]);

        let (rules, readings) = (&Rules::default(), &mut Readings::default());
        let case = |_| {
            let pod = without_nulls(dice.pod("case", None));
            let question = Question {
                snapshot: &snapshot,
                rules,
                pod: &from_value(pod.clone()).unwrap(),
                is_tenants: false,
            };
            let refusals = aliquot_plan::explain(question, readings).unwrap().refusals;
            let open = refusals
                .iter()
                .filter(|it| it.cause.ends_with('>'))
                .flat_map(|it| it.nodes.clone());
            (pod, open.collect::<BTreeSet<_>>())
        };
        let mut cases: Vec<_> = (0..CASES_A_ROUND).map(case).collect();
        sizes.extend(cases.iter().map(|(_, open)| open.len()));

        // A scheduler may not have heard of the newest nodes and pods yet, so a case that differs is asked again.
        for attempt in 0.. {
            let label = format!("{round}-{attempt}");
            for (at, (pod, _)) in cases.iter_mut().enumerate() {
                (pod["metadata"]["name"], pod["metadata"]["labels"]["try"]) =
                    (json!(format!("case-{label}-{at:03}")), json!(label));
            }
            create(&testbed, &Vec::from_iter(cases.iter().map(|it| it.0.clone())));
            let selector = format!("-l=try={label}");
            let refusals = || {
                let pods =
                    all::<k8s_openapi::api::core::v1::Pod>(&testbed, &["pods", "-A", &selector]);
                let refusal = |it: &Arc<_>| {
                    Some((
                        aliquot_cluster::pod::reference(it).name,
                        aliquot_cluster::pod::last_refusal(it)?.to_owned(),
                    ))
                };
                Ok(pods.iter().map(refusal).collect::<Option<std::collections::BTreeMap<_, _>>>())
            };
            let refusals = testbed.until("each pod's refusal", refusals).unwrap();
            cases.retain(|(pod, open)| {
                named_in(&refusals[pods::name(pod)]).collect::<BTreeSet<_>>() != *open
            });
            for name in NAMESPACES {
                testbed
                    .kubectl(&[
                        "delete",
                        "--raw",
                        &format!("/api/v1/namespaces/{name}/pods?labelSelector=try"),
                    ])
                    .unwrap();
            }
            let Some((pod, open)) = cases.first() else { break };
            assert!(
                attempt < 2,
                "{} differ. plan opens {open:?} to {pod}\nbut {}",
                cases.len(),
                refusals[pods::name(pod)]
            );
        }
    }
    assert!(sizes.len() > 10, "the cases show too little: {sizes:?}");
}
