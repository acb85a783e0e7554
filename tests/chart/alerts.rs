//! The alerts, judged by Prometheus's own tool.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use xtask::shell::Run;
use xtask::tools;

#[test]
fn each_alert_fires_on_its_fault_and_none_on_a_sound_cluster() {
    let promtool = || Command::new(tools::prometheus().unwrap().join("promtool"));
    let file = xtask::project().join("charts/aliquot/files/rules.yaml");
    let rules: Value = serde_saphyr::from_slice(&fs::read(&file).unwrap()).unwrap();
    // Each series, with its sound value and its faulty one.
    let series = [
        ("aliquot_scheduler_leader", 1, 0),
        ("up{job=\"aliquot\"}", 1, 0),
        ("aliquot_card_healthy", 1, 0),
        ("aliquot_card_foreign_memory_bytes", 0, 9),
        ("aliquot_container_booked_memory_bytes", 100, 100),
        ("aliquot_container_used_memory_bytes", 100, 200),
        ("aliquot_container_share_enforced", 1, 0),
        ("aliquot_container_idle_seconds", 0, 99999),
        ("aliquot_scheduler_waiting_pods", 0, 1),
    ];
    let series = series.map(|(name, sound, faulty)| json!({"series": name, "values": format!("{sound}+0x90 {faulty}+0x90")}));
    let firing = |at, count| {
        let expression = "count(ALERTS{alertstate=\"firing\"}) or vector(0)";
        json!({"expr": expression, "eval_time": at, "exp_samples": [{"labels": "{}", "value": count}]})
    };
    let checks =
        [firing("85m", 0), firing("175m", rules["groups"][0]["rules"].as_array().unwrap().len())];
    let test = json!({"rule_files": [file],
        "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]});
    let cases = tempfile::NamedTempFile::new().unwrap();
    fs::write(&cases, test.to_string()).unwrap();
    promtool().args(["check", "rules"]).arg(&file).read().unwrap();
    promtool().args(["test", "rules"]).arg(cases.path()).show().unwrap();
}
