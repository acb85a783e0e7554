//! Stand-ins for the device plugins that Aliquot replaces.

use serde_json::{Value, json};

use crate::pods::simple;
use crate::testbed::Testbed;

/// It runs on the node until it is dropped.
pub struct Predecessor<'a> {
    testbed: &'a Testbed,
    pid: String,
}

impl<'a> Predecessor<'a> {
    /// `resources` have their ids as `ID` or `PREFIX*COUNT`.
    pub fn start(testbed: &'a Testbed, visible: &str, resources: &[(&str, &str)]) -> Self {
        let program = env!("CARGO_BIN_EXE_stand-in-predecessor");
        let arguments: String =
            resources.iter().map(|(name, ids)| format!(" '{name}={ids}'")).collect();
        let pid = testbed
            .shell(&format!("setsid {program} '{visible}'{arguments} >/dev/null 2>&1 & echo $!"));
        for (resource, ids) in resources {
            testbed
                .await_slots(resource, ids.split_once('*').map_or(1, |it| it.1.parse().unwrap()));
        }
        Self { testbed, pid }
    }
}

impl Drop for Predecessor<'_> {
    fn drop(&mut self) {
        let _ = self.testbed.command("sh").arg("-c").arg(format!("kill {}", self.pid)).status();
    }
}

/// As its own scheduler would have bound it.
pub fn placed(name: &str, limits: &str, annotations: Value) -> Value {
    let mut pod = simple(name, limits);
    (pod["metadata"]["annotations"], pod["spec"]["nodeName"]) = (annotations, json!("ash"));
    pod
}
