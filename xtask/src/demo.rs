//! `cargo xtask demo`

use std::path::PathBuf;

use comfy_table::{Table, presets};
use serde_json::Value;
use xtask::cluster::{Cluster, NODE, Setup};
use xtask::examples;
use xtask::shell::say;

pub fn run(binary: PathBuf, keep: bool) -> anyhow::Result<()> {
    say("Starting Kubernetes with simulated cards, and installing the chart");
    let cluster = Cluster::start(&Setup::new(binary, examples::machine()?))?;
    if let Some(why) = &cluster.no_node {
        say(format_args!("SKIPPED: the kubelet, the agent and the containers, because {why}."));
        say("The real control plane admits and places the pods, but they do not run.");
    }
    say("Applying examples/");
    let mut pods = examples::apply(&cluster)?;
    pods.sort_by_key(|pod| pod["metadata"]["creationTimestamp"].to_string());

    let inventory = record(&cluster.get(&["node", NODE])?, "aliquot.dev/inventory");
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "POD",
        "CONTAINER",
        "CARD",
        "MEMORY",
        "COMPUTE",
        "STATUS",
    ]);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    for pod in &pods {
        let assignment = record(pod, "aliquot.dev/assignment");
        for (container, grants) in assignment["containers"].as_object().into_iter().flatten() {
            for grant in grants.as_array().into_iter().flatten() {
                let mut devices = inventory["devices"].as_array().into_iter().flatten();
                let card =
                    devices.find(|device| device["id"] == grant["id"]).unwrap_or(&Value::Null);
                let compute = grant["computeThousandths"].as_u64().filter(|compute| *compute > 0);
                table.add_row([
                    text(&pod["metadata"]["name"]),
                    container,
                    &format!("{} #{}", text(&card["product"]), card["index"]),
                    &format!("{} of {} MiB", grant["memoryMiB"], card["memoryMiB"]),
                    &compute.map_or("-".to_owned(), |compute| format!("{}%", compute / 10)),
                    text(&pod["status"]["phase"]),
                ]);
            }
        }
    }
    println!("\n{}\n", table.trim_fmt());
    for pod in &pods {
        if let Some(why) = examples::why_waiting(pod) {
            // kube-scheduler's own plugins add the rest.
            let why = why.split_inclusive(". ").next().unwrap_or(why).trim_end();
            println!("{} waits: {why}\n", text(&pod["metadata"]["name"]));
        }
    }
    if keep {
        let rig = cluster.keep();
        println!(
            "The cluster is still up.\n  Use it:   {rig} run kubectl get pods\n  Stop it:  {rig} down"
        );
    } else {
        say("Taking the cluster down");
    }
    Ok(())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn record(object: &Value, annotation: &str) -> Value {
    serde_json::from_str(text(&object["metadata"]["annotations"][annotation])).unwrap_or_default()
}
