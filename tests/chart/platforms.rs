//! What the chart gives each platform, as read from that platform's documentation and source.

use aliquot_cluster::autoscaling::protection;
use aliquot_cluster::rules::Rules;
use aliquot_model::{Config, Record};
use serde_json::{Value, json};

use crate::templates::rendered_with;

/// As Argo CD renders it: with no cluster, and with a version that has no patch number.
fn objects(apis: &[&str], values: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&rendered_with("1.36", apis, values).unwrap()).unwrap()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn pods(objects: &[Value]) -> impl Iterator<Item = &Value> {
    objects.iter().map(|it| &it["spec"]["template"]["spec"]).filter(|it| it.is_object())
}

fn webhooks(objects: &[Value]) -> &Value {
    objects.iter().find(|it| it["kind"] == "MutatingWebhookConfiguration").unwrap()
}

#[test]
fn two_renderings_are_the_same_and_leave_the_certificate_to_the_scheduler() {
    let all = objects(&[], &[]);
    assert_eq!(all, objects(&[], &[]));
    assert!(!json!(all).to_string().contains("caBundle"));
    let secrets: Vec<_> = all.iter().filter(|it| it["kind"] == "Secret").collect();
    assert!(matches!(secrets[..], [only] if only.get("data").is_none()), "{secrets:?}");
}

#[test]
fn on_openshift_each_pods_account_may_use_the_constraints_that_it_needs() {
    assert!(!json!(objects(&[], &[])).to_string().contains("openshift"));
    for values in [&[][..], &["webhook.hostNetwork=true"]] {
        let all = objects(&["security.openshift.io/v1"], values);
        for pod in pods(&all) {
            let account = &pod["serviceAccountName"];
            let is_confined = pod["securityContext"]["runAsNonRoot"] == true
                && pod["hostNetwork"] != true
                && !pod["volumes"].to_string().contains("hostPath");
            let bindings = all.iter().filter(|it| it["subjects"][0]["name"] == *account);
            let roles = bindings.flat_map(|it| {
                let named = &it["roleRef"];
                all.iter().filter(|it| {
                    it["kind"] == named["kind"] && it["metadata"]["name"] == named["name"]
                })
            });
            let rules =
                roles.flat_map(|it| list(&it["rules"])).filter(|it| it["verbs"] == json!(["use"]));
            let allowed: Vec<_> = rules.flat_map(|it| list(&it["resourceNames"])).collect();
            let shares_account = !values.is_empty() && account == "release-name-scheduler";
            let needed = if is_confined && !shares_account { "nonroot-v2" } else { "privileged" };
            assert_eq!(allowed, [needed], "{account}");
        }
    }
}

#[test]
fn aks_is_told_to_leave_the_webhooks_alone() {
    let all = objects(&[], &[]);
    assert_eq!(webhooks(&all)["metadata"]["annotations"]["admissions.enforcer/disabled"], "true");
}

#[test]
fn only_the_webhook_goes_on_the_hosts_network() {
    let all = objects(&[], &["webhook.hostNetwork=true", "webhook.hostPort=9999"]);
    let on_host: Vec<_> = pods(&all).filter(|it| it["hostNetwork"] == true).collect();
    let containers: Vec<_> = on_host.iter().flat_map(|it| list(&it["containers"])).collect();
    let [container] = containers[..] else { panic!("{containers:?}") };
    for flag in ["--webhook-only", "--webhook-address=0.0.0.0:9999"] {
        assert!(list(&container["args"]).any(|it| it == flag), "{container}");
    }
    assert!(pods(&objects(&[], &[])).all(|it| it["hostNetwork"].is_null()));
}

#[test]
fn pods_are_marked_for_driver_upgrades_only_beside_the_gpu_operator() {
    let marks = |apis, values| webhooks(&objects(apis, values)).to_string().contains("mark-driver");
    assert!(
        marks(&["nvidia.com/v1/ClusterPolicy"], &[]) && marks(&[], &["nvidia.gpuOperator=true"])
    );
    assert!(!marks(&[], &[]));
}

const POOL: [&str; 6] = [
    "name=a",
    "nodeSelector.pool=a",
    "memory=768Gi",
    "gpus[0].product=A10",
    "gpus[0].count=8",
    "gpus[0].memory=24Gi",
];

fn with_pools(count: usize, last: &str) -> anyhow::Result<Rules> {
    let pool = |at| {
        POOL.iter().chain([&"cpu=1", &last]).map(move |it| format!("autoscaling.pools[{at}].{it}"))
    };
    let values: Vec<_> = (0..count).flat_map(pool).collect();
    let values: Vec<_> = values.iter().map(String::as_str).collect();
    let all: Vec<Value> = serde_saphyr::from_multiple(&rendered_with("1.36", &[], &values)?)?;
    let variables = pods(&all).flat_map(|it| list(&it["containers"][0]["env"]));
    let config = variables.filter(|it| it["name"] == Config::NAME).last().unwrap();
    Ok(Rules::new(Config::decode(config["value"].as_str().unwrap())?)?)
}

#[test]
fn a_pool_reaches_the_scheduler_as_it_was_meant_or_stops_the_install() {
    for (cpu, millicores) in [("cpu=96", 96000), ("cpu=95690m", 95690), ("cpu=7.5", 7500)] {
        let rules = with_pools(1, cpu).unwrap();
        assert_eq!(rules.pools[0].allocatable.millicores, millicores);
        assert_eq!(rules.pools[0].inventory.devices[7].memory.0, 24576);
        assert!(rules.config.autoscaling.protect_nodes);
    }
    for (count, mistake, named) in [
        (1, "gpus[0].memory=24576", "memory 24576 needs a unit"),
        (1, "memory=768GB", "memory 768GB needs a unit"),
        (1, "labels.product=Tesla T4", "cannot be a label"),
        (1, "gpus[0].product=AMD Instinct MI300X", "add vendor: amd"),
        (1, "gpus[0].count=0", "count"),
        (1, "selector.pool=a", "selector"),
        (2, "cpu=1", "are named a"),
    ] {
        let error = with_pools(count, mistake).unwrap_err().to_string();
        assert!(error.split_once("failed: ").unwrap().1.contains(named), "{error}");
    }
}

#[test]
fn the_scheduler_may_write_the_annotations_that_the_code_writes() {
    let allowed = [protection::KEYS[0], protection::KEYS[1], protection::RECORD].join("\", \"");
    assert!(rendered_with("1.36", &[], &[]).unwrap().contains(&format!("key in [\"{allowed}\"]")));
}

#[test]
fn device_classes_are_rendered_only_for_a_version_that_has_them() {
    let has_classes = |version| {
        rendered_with(version, &["resource.k8s.io/v1"], &[]).unwrap().contains("kind: DeviceClass")
    };
    assert_eq!(["1.31", "1.33", "1.34"].map(has_classes), [false, false, true]);
}
