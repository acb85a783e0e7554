//! The chart knows the dialects as the code does, also when they are renamed or left out.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use aliquot_cluster::adoption;
use aliquot_cluster::dialect::Circumstances;
use aliquot_cluster::dialect::set::Dialects;
use aliquot_model::Vendor;
use aliquot_model::config::Requests;
use serde::de::DeserializeOwned;
use serde_json::Value;
use xtask::shell::Run;
use xtask::tools;

fn rendered(values: &[&str]) -> anyhow::Result<String> {
    rendered_for(&tools::kubernetes_version(), values)
}

fn rendered_for(version: &str, values: &[&str]) -> anyhow::Result<String> {
    rendered_with(version, &[], values)
}

/// `apis` are those that the cluster has beyond the usual ones.
pub fn rendered_with(version: &str, apis: &[&str], values: &[&str]) -> anyhow::Result<String> {
    let mut helm = Command::new(tools::kubernetes_program("helm")?);
    helm.args(["template", "--set=image.repository=aliquot"])
        .arg(xtask::project().join("charts/aliquot"));
    helm.arg(format!("--kube-version={version}"));
    helm.args(apis.iter().map(|api| format!("--api-versions={api}")));
    helm.args(values.iter().map(|value| format!("--set={value}"))).read()
}

/// The JSON value that follows the first `mark`, also inside a quoted string.
fn json_after<T: DeserializeOwned>(chart: &str, mark: &str) -> T {
    let rest = chart.split_once(mark).unwrap().1.replace("\\\"", "\"");
    serde_json::Deserializer::from_str(&rest).into_iter().next().unwrap().unwrap()
}

#[test]
fn the_chart_lists_the_resources_that_the_code_reads() {
    let renames =
        [("nvidia.com/gpu", "example.com/card"), ("nvidia.com/gpumem", "example.com/vram")];
    let requests = Requests {
        volcano: false,
        rename: renames.map(|(stock, name)| (stock.into(), name.into())).into(),
        ..Requests::default()
    };
    let values = [
        "requests.volcano=false",
        "requests.rename.nvidia\\.com/gpu=example.com/card",
        "requests.rename.nvidia\\.com/gpumem=example.com/vram",
    ];
    for (requests, values) in [(Requests::default(), &[][..]), (requests, &values)] {
        let (dialects, chart) = (Dialects::new(&requests).unwrap(), rendered(values).unwrap());
        let amounts =
            || [Vendor::Nvidia, Vendor::Amd].into_iter().flat_map(|it| dialects.amounts(it));
        let listed = |mark| json_after::<BTreeSet<String>>(&chart, mark);
        assert_eq!(listed("ignoredResources: "), amounts().map(String::from).collect());
        assert_eq!(
            listed("    (name in "),
            dialects.counts().chain(amounts()).map(String::from).collect()
        );

        let implied = |amount: &str| {
            let reading = dialects.read([(amount, "1")].into_iter(), Circumstances::default());
            Some((amount.to_owned(), reading.unwrap().missing_count?))
        };
        let count_of: BTreeMap<_, _> = amounts().filter_map(implied).collect();
        assert_eq!(count_of, json_after(&chart, "name: countOf\n      expression: \""));
    }
}

#[test]
fn the_chart_guards_every_record_of_the_peers() {
    let chart = rendered(&[]).unwrap();
    let guarded: Vec<String> = json_after(&chart, "!(key in ");
    assert_eq!(guarded, adoption::record_keys().collect::<Vec<_>>());
    assert_eq!(json_after::<String>(&chart, "|| key.startsWith("), adoption::CONTAINER_MINORS);
}

#[test]
fn a_misspelt_key_or_value_stops_the_install() {
    for (value, named) in [
        ("placement.cardPolicy=pack", "cardPolicy"),
        ("scheduler.replica=3", "replica"),
        ("gpus.cards[0].slot=3", "slot"),
        ("gpus.migStrategy=Mixed", "migStrategy"),
    ] {
        let error = rendered(&[value]).unwrap_err().to_string();
        assert!(error.split_once("schema").unwrap().1.contains(named), "{error}");
    }
}

#[test]
fn kube_scheduler_has_the_clusters_own_version() {
    for (version, tag) in [
        ("1.35", "v1.35.0"),
        ("v1.37", "v1.37.0"),
        ("1.36.2", "v1.36.2"),
        ("v1.34.3+k3s1", "v1.34.3"),
        ("v1.33.5-eks-113cf36", "v1.33.5"),
        ("v1.32.9-gke.1072000", "v1.32.9"),
    ] {
        assert!(
            rendered_for(version, &[]).unwrap().contains(&format!("/kube-scheduler:{tag}\"")),
            "{version}"
        );
    }
}

#[test]
fn every_container_is_confined_and_no_role_reaches_further_than_it_must() {
    let all = [
        "metrics.serviceMonitor=true",
        "metrics.rules=true",
        "metrics.dashboard=true",
        "metrics.labels.release=x",
        "webhook.hostNetwork=true",
    ];
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered(&all).unwrap()).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut privileged = Vec::new();
    for object in &objects {
        let pod = &object["spec"]["template"]["spec"];
        for container in list(&pod["containers"]) {
            let context = &container["securityContext"];
            assert!(
                context["readOnlyRootFilesystem"] == true
                    && container["resources"]["requests"].is_object()
            );
            assert!(container["livenessProbe"].is_object() || object["kind"] == "Job");
            if pod["securityContext"]["runAsNonRoot"] != true
                || context["capabilities"]["drop"][0] != "ALL"
            {
                privileged.push(container["name"].clone());
            }
        }
        for rule in list(&object["rules"]) {
            let is_sensitive =
                list(&rule["resources"]).iter().any(|it| it == "secrets" || it == "configmaps");
            assert!(
                !rule.to_string().replace(r#""scope":"*""#, "").contains('*')
                    && (!is_sensitive || rule["resourceNames"].is_array()),
                "{rule}"
            );
        }
    }
    assert_eq!(privileged, ["agent", "plugin"]);
    let of_kind = |kind| objects.iter().find(|it| it["kind"] == kind).unwrap();
    assert_eq!(of_kind("ServiceMonitor")["metadata"]["labels"]["release"], "x");
    assert_eq!(of_kind("PrometheusRule")["spec"]["groups"][0]["name"], "aliquot");
    let dashboard = objects.iter().find_map(|it| it["data"]["aliquot.json"].as_str()).unwrap();
    assert_eq!(serde_json::from_str::<Value>(dashboard).unwrap()["uid"], "aliquot");
}

#[test]
fn a_long_backoff_is_only_for_a_kube_scheduler_that_can_cut_it_short() {
    let backoff = |version, values| {
        json_after::<u32>(&rendered_for(version, values).unwrap(), "podMaxBackoffSeconds: ")
    };
    assert_eq!(["1.32.5", "1.33.4-eks-1", "1.35.0"].map(|it| backoff(it, &[])), [2, 30, 600]);
    assert_eq!(backoff("1.34.3", &["scheduler.kubeSchedulerImage.tag=v1.32.9"]), 2);
}
