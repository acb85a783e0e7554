//! The chart as Argo CD and Flux apply it, and compare it with the cluster.

use serde_json::{Value, json};
use xtask::cluster::Cluster;
use xtask::shell::Run;
use xtask::tools;

use crate::pods;
use crate::testbed::{Testbed, one_card, setup};

/// With no cluster, and so with the version and the APIs given. Hooks are left out.
fn rendered(testbed: &Testbed, values: &[&str], apis: &[&str]) -> Vec<Value> {
    let (version, mut helm) = (tools::kubernetes_version(), testbed.command("helm"));
    helm.args(["template", "--no-hooks", "--kube-version", version.rsplit_once('.').unwrap().0]);
    let apis =
        apis.iter().copied().chain(xtask::cluster::serves_claims().then_some("resource.k8s.io/v1"));
    helm.args(apis.map(|it| format!("--api-versions={it}")));
    let values: Vec<_> = values.iter().map(|it| it.to_string()).collect();
    helm.args(Cluster::release(&xtask::project().join("charts/aliquot"), &values));
    serde_saphyr::from_multiple(&helm.read().unwrap()).unwrap()
}

fn kubectl(testbed: &Testbed, words: &str, objects: &[Value]) -> anyhow::Result<String> {
    let mut kubectl = testbed.command("kubectl");
    kubectl.args(words.split(' ')).args(["-n=aliquot", "-f=-"]).feed(&pods::list(objects))?.read()
}

/// Each value that is owned as a whole, and that the cluster has in another form. Argo CD fills
/// in no default before it compares one.
fn drift(owned: &Value, wanted: &Value, live: &Value, path: &str) -> Vec<String> {
    let owned = owned.as_object().unwrap();
    if owned.is_empty() {
        let is_empty = [json!(null), json!([]), json!({})].contains(wanted);
        let differs = !is_empty && wanted != live;
        return Vec::from_iter(differs.then(|| format!("{path}: {wanted} is stored as {live}")));
    }
    let below = |(key, owned): (&String, &Value)| {
        let part = |of: &Value| match key.split_once(':') {
            Some(("f", field)) => of[field].clone(),
            Some(("k", keys)) => {
                let keys: serde_json::Map<_, _> = serde_json::from_str(keys).unwrap();
                let mut items = of.as_array().into_iter().flatten();
                let is_it = |it: &&Value| {
                    keys.iter().all(|(key, own)| it.get(key).is_none_or(|it| it == own))
                };
                items.find(is_it).cloned().unwrap_or_default()
            }
            _ => Value::Null,
        };
        drift(owned, &part(wanted), &part(live), &format!("{path}/{key}"))
    };
    owned.iter().flat_map(below).collect()
}

#[test]
fn an_installed_chart_shows_no_drift_and_each_platforms_values_are_accepted() {
    let testbed = Testbed::shared_without_node(&setup(one_card(24000)));
    let wanted = rendered(&testbed, &[], &[]);
    let live = kubectl(&testbed, "get -o=json --show-managed-fields", &wanted).unwrap();
    assert!(live.contains("caBundle") && live.contains("tls.key"));
    let live: Value = serde_json::from_str(&live).unwrap();
    for (wanted, live) in wanted.iter().zip(live["items"].as_array().unwrap()) {
        let managers = live["metadata"]["managedFields"].as_array().into_iter().flatten();
        let owned = managers.filter(|it| it["manager"] == "helm").map(|it| &it["fieldsV1"]).next();
        let name = format!("{} {}", live["kind"], pods::name(live));
        assert_eq!(drift(owned.expect(&name), wanted, live, &name), [""; 0]);
    }
    kubectl(&testbed, "diff --server-side --field-manager=argocd-controller", &wanted).unwrap();

    let openshift = ["security.openshift.io/v1"];
    for (values, apis) in [
        (&["values-k3s.yaml"][..], &[][..]),
        (&["values-gpu-operator.yaml"], &[]),
        (&["values-gpu-operator.yaml"], &openshift),
        (&["webhook.hostNetwork=true"], &[]),
        (&["webhook.hostNetwork=true"], &openshift),
    ] {
        let apply = "apply --server-side --field-manager=helm --dry-run=server --validate=strict";
        kubectl(&testbed, apply, &rendered(&testbed, values, apis)).unwrap();
        let values: Vec<_> = values.iter().map(|it| it.to_string()).collect();
        let release = Cluster::release(&xtask::project().join("charts/aliquot"), &values);
        testbed.command("helm").args(["upgrade", "--dry-run=server"]).args(release).read().unwrap();
    }
}
