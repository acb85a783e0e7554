//! Stands in for `nvidia-container-runtime` where a test machine has none.
//!
//! Like the real one, it wraps runc, and at `create` applies the CDI device that
//! `NVIDIA_VISIBLE_DEVICES` names, or gives every card for `all`.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Context;
use serde_json::{Value, json};

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn push(list: &mut Value, item: Value) {
    *list = items(list).cloned().chain([item]).collect();
}

fn find_edits(name: &str) -> anyhow::Result<Value> {
    for file in fs::read_dir("/var/run/cdi")? {
        let text = fs::read(file?.path()).unwrap_or_default();
        let spec: Value = serde_json::from_slice(&text).unwrap_or_default();
        for device in items(&spec["devices"]) {
            if name.split_once('=') == spec["kind"].as_str().zip(device["name"].as_str()) {
                return Ok(device["containerEdits"].clone());
            }
        }
    }
    anyhow::bail!("unresolvable CDI device {name}")
}

fn apply(edits: &Value, config: &mut Value) -> anyhow::Result<()> {
    items(&edits["env"]).for_each(|variable| push(&mut config["process"]["env"], variable.clone()));
    for node in items(&edits["deviceNodes"]) {
        let number = fs::metadata(node["hostPath"].as_str().context("no hostPath")?)?.rdev();
        let (major, minor) = (number >> 8 & 0xfff, number & 0xff);
        let device = json!({"path": node["path"], "type": "c", "major": major, "minor": minor});
        push(&mut config["linux"]["devices"], device);
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
        push(&mut config["linux"]["resources"]["devices"], rule);
    }
    for mount in items(&edits["mounts"]) {
        let others =
            items(&config["mounts"]).filter(|it| it["destination"] != mount["containerPath"]);
        let added = json!({"destination": mount["containerPath"], "source": mount["hostPath"], "options": mount["options"]});
        config["mounts"] = others.cloned().chain([added]).collect();
    }
    for hook in items(&edits["hooks"]) {
        push(&mut config["hooks"][hook["hookName"].as_str().context("no hookName")?], hook.clone());
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let Some(bundle) = arguments.iter().skip_while(|word| *word != "--bundle").nth(1) {
        let file = Path::new(bundle).join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&file)?)?;
        let variables = items(&config["process"]["env"]).filter_map(Value::as_str);
        let named = variables.rev().find_map(|it| it.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
        let named = named.map(|it| if it == "all" { "nvidia.com/gpu=all" } else { it });
        if let Some(name) = named.filter(|name| name.contains('=')) {
            apply(&find_edits(name)?, &mut config)?;
            fs::write(file, config.to_string())?;
        }
    }
    Err(Command::new("runc").args(arguments).exec().into())
}
