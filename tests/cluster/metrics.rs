//! A real Prometheus scrapes the cluster, at the chart's Service.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use aliquot_sim::Process;
use serde_json::{Value, json};
use xtask::shell::Run;
use xtask::tools;

use crate::pods::simple;
use crate::testbed::{Testbed, setup, two_cards};

fn shipped(name: &str) -> PathBuf {
    xtask::project().join("charts/aliquot/files").join(name)
}

fn promtool() -> Command {
    Command::new(tools::prometheus().unwrap().join("promtool"))
}

fn start_prometheus(testbed: &Testbed) {
    let rig = PathBuf::from(testbed.shell("dirname $KUBECONFIG").trim());
    // Debian builds it with no discovery of Kubernetes, so the Service is looked up for it.
    let targets = || {
        let slices = testbed.get(&[
            "endpointslices",
            "-n=aliquot",
            "-l=kubernetes.io/service-name=aliquot-metrics",
        ])?;
        let target = |it: &Value| {
            Some(format!(
                "{}:{}",
                it["endpoints"][0]["addresses"][0].as_str()?,
                it["ports"][0]["port"].as_u64()?
            ))
        };
        let all: Vec<_> = slices["items"].as_array().unwrap().iter().filter_map(target).collect();
        Ok((all.len() == 2).then_some(all))
    };
    let targets =
        testbed.until("the Service to list the agent and the scheduler", targets).unwrap();
    let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [shipped("rules.yaml")],
        "scrape_configs": [{"job_name": "aliquot", "honor_labels": true, "scheme": "https",
            "tls_config": {"insecure_skip_verify": true}, "authorization": {"credentials": testbed.token("metrics").unwrap()},
             "static_configs": [{"targets": targets}]}]});
    fs::write(rig.join("prometheus.json"), config.to_string()).unwrap();
    let (program, rig) = (tools::prometheus().unwrap().join("prometheus"), rig.display());
    testbed.shell(&format!(
        "setsid {} --config.file={rig}/prometheus.json --storage.tsdb.path={rig}/series \
         --web.listen-address=0.0.0.0:9090 >{rig}/log/prometheus.log 2>&1 &",
        program.display()
    ));
}

/// The values, in order.
fn query(testbed: &Testbed, expression: &str) -> anyhow::Result<Vec<f64>> {
    let mut ask = testbed.command(&promtool().get_program().to_string_lossy());
    let series =
        ask.args(["query", "instant", "-o", "json", "http://127.0.0.1:9090", expression]).read()?;
    let series: Vec<Value> = serde_json::from_str(&series)?;
    let mut values: Vec<f64> =
        series.iter().map(|it| it["value"][1].as_str().unwrap().parse().unwrap()).collect();
    values.sort_by(f64::total_cmp);
    Ok(values)
}

fn await_values(testbed: &Testbed, expression: &str, expected: &[f64]) {
    let check = || {
        let values = query(testbed, expression)?;
        anyhow::ensure!(values == expected, "it is {values:?}");
        Ok(Some(()))
    };
    testbed.until(&format!("{expression} to be {expected:?}"), check).unwrap();
}

/// `busy` has a third of a card.
fn gpu_seconds_are_right_across_a_restart_of_the_agent(testbed: &Testbed) {
    // The API server proxies only to pods, so one stands at the node's address, where Prometheus listens.
    let mut stand_in = simple("prometheus", "cpu=10m");
    stand_in["metadata"]["labels"] = json!({"app": "prometheus"});
    stand_in["spec"]["hostNetwork"] = json!(true);
    testbed.run(&stand_in);
    testbed.kubectl(&["expose", "pod", "prometheus", "--port=9090"]).unwrap();
    let pod = serde_json::from_value(testbed.get(&["pod", "busy"]).unwrap()).unwrap();
    let bound = aliquot_cluster::pod::bound_at(&pod).unwrap();
    let age = || (k8s_openapi::jiff::Timestamp::now().as_second() - bound) as f64;
    let agent =
        testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"]).unwrap();
    let agent = &agent["items"][0]["status"]["containerStatuses"][0];
    testbed.signal(agent, "SIGSTOP");
    let stopped = age();
    testbed.until("a gap that would show", || Ok((age() > stopped + 12.0).then_some(()))).unwrap();
    testbed.kill_container(agent);
    // Between two looks of the agent it falls behind by up to five seconds, and never gets ahead.
    let is_right = || {
        let report = testbed.aliquot("usage --since=1h --by=workload -o=json").read()?;
        let rows = serde_json::from_str::<Value>(&report)?["rows"].take();
        let own = rows.as_array().unwrap().iter().find(|it| it["keys"][0] == "default/Pod/busy");
        let (seconds, age) =
            (own.map_or(0.0, |it| it["bookedGpuHours"].as_f64().unwrap() * 3600.0 * 3.0), age());
        assert!(seconds < age + 2.0, "{seconds} s are counted of {age}");
        anyhow::ensure!(seconds > age - 4.0, "{seconds} s are counted of {age}");
        Ok(Some(()))
    };
    testbed.until("the count to be right", is_right).unwrap();
}

#[test]
fn each_container_has_its_own_figures_and_every_panel_has_data() {
    let mut machine = two_cards().with_amd("AMD Instinct MI210", 65520, 1);
    let mut setup = setup(machine.clone());
    setup.values = vec!["metrics.hamiNames=true".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    start_prometheus(&testbed);
    await_values(&testbed, "up", &[1.0, 1.0]);
    let run = |name, limits| {
        let mut pod = simple(name, limits);
        pod["metadata"]["annotations"] = json!({"nvidia.com/use-gpuindexes": "0"});
        testbed.pid_of(&testbed.run(&pod))
    };
    let (busy, idle) =
        (run("busy", "nvidia.com/gpumem=8000"), run("idle", "nvidia.com/gpumem=4000"));
    let rocm = run("rocm", "amd.com/gpu=1 amd.com/gpumem=9000");
    run("unborn", "nvidia.com/gpumem=1000");
    let process = |pid, memory_mib, busy_percent| Process { pid, memory_mib, busy_percent };
    machine.gpus[0].set("processes", json!([process(busy, 6000, 80), process(idle, 500, 0)]));
    machine.amd_gpus[0].processes = vec![process(rocm, 7000, 50)];
    testbed.change_machine(&machine).unwrap();
    testbed.apply(&simple("yew", "nvidia.com/gpumem=30000").to_string()).unwrap();

    await_values(
        &testbed,
        "aliquot_container_used_memory_bytes / 2^20",
        &[0.0, 500.0, 6000.0, 7000.0],
    );
    await_values(&testbed, "aliquot_container_used_compute_ratio", &[0.0, 0.0, 0.5, 0.8]);
    await_values(
        &testbed,
        "aliquot_container_used_compute_ratio{pod='busy', container='main'}",
        &[0.8],
    );
    await_values(&testbed, "aliquot_card_used_compute_ratio", &[0.0, 0.5, 0.8]);
    await_values(&testbed, "aliquot_card_booked_memory_bytes / 2^20", &[0.0, 9000.0, 13000.0]);
    await_values(
        &testbed,
        "hami_container_device_utilization_ratio{pod='busy', zone='vGPU'}",
        &[80.0],
    );
    await_values(&testbed, "aliquot_scheduler_waiting_pods", &[1.0]);
    await_values(&testbed, "count(aliquot_scheduler_refusals_total{cause='memory'} > 0)", &[1.0]);
    await_values(&testbed, "ALERTS{alertname=~'AliquotPodsAreWaiting|AliquotHasNoLeader'}", &[1.0]);
    testbed.await_output("top pods busy -o=json", |top| {
        let top: Value = serde_json::from_str(top).unwrap();
        top["nodes"][0]["cards"][0]["pods"][0]["used"]
            == json!({"memoryMiB": 6000, "computePercent": 80})
    });

    gpu_seconds_are_right_across_a_restart_of_the_agent(&testbed);

    testbed.kubectl(&["create", "quota", "gpus", "--hard=limits.nvidia.com/gpumem=90000"]).unwrap();
    let dashboard: Value =
        serde_json::from_slice(&fs::read(shipped("dashboard.json")).unwrap()).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap());
    for target in targets {
        let expression = target["expr"].as_str().unwrap().replace("$__rate_interval", "5m");
        let expression = expression.replace("$namespace", "default").replace("$node", "ash");
        let has_data =
            || Ok(query(&testbed, &expression)?.iter().any(|it| it.is_finite()).then_some(()));
        testbed.until(&format!("data for {expression}"), has_data).unwrap();
    }
    for text in ["agent", "scheduler"].map(|it| testbed.scrape(it)) {
        // HAMi chose that name, and promtool frowns on its ending.
        let text: String =
            text.split_inclusive('\n').filter(|it| !it.contains("hami_gpu_shared_count")).collect();
        promtool().args(["check", "metrics"]).feed(&text).unwrap().read().unwrap();
    }

    testbed.kubectl(&["delete", "pods", "--all"]).unwrap();
    await_values(&testbed, "count({pod!='', since=''})", &[]);
    testbed.stop("kubelet").unwrap();
    testbed.kubectl(&["delete", "node", "ash"]).unwrap();
    await_values(&testbed, "count({node='ash'})", &[]);
}
