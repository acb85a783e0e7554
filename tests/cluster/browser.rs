//! Headless Chromium, driven over its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};
use xtask::tools;

use crate::testbed::Testbed;

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
}

impl Browser {
    /// It runs in the cluster's network, from which nothing else can be reached.
    pub fn open(testbed: &Testbed) -> Self {
        let (program, libraries) = tools::chromium().unwrap();
        // It reads and writes descriptors 3 and 4. As root it starts only with no sandbox.
        let script = r#"rig=$(dirname $KUBECONFIG); [ $(id -u) = 0 ] && as_root=--no-sandbox
            exec "$0" --headless --disable-gpu --no-first-run --disable-background-networking $as_root \
            --remote-debugging-pipe --user-data-dir=$rig/browser 3<&0 4>&1 >$rig/log/browser.log 2>&1"#;
        let mut command = testbed.command("env");
        command
            .arg(format!("LD_LIBRARY_PATH={}", libraries.display()))
            .args(["sh", "-c", script])
            .arg(program);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, replies, session: Value::Null, calls: 0 };
        let tab =
            browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.session = browser
            .call("Target.attachToTarget", json!({"targetId": tab, "flatten": true}))["sessionId"]
            .take();
        browser
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": parameters, "sessionId": self.session});
        call.as_object_mut().unwrap().retain(|_, it| !it.is_null());
        write!(self.process.stdin.as_ref().unwrap(), "{call}\0").unwrap();
        loop {
            let mut message = Vec::new();
            assert!(self.replies.read_until(0, &mut message).unwrap() > 0, "Chromium has ended");
            let mut reply: Value = serde_json::from_slice(&message[..message.len() - 1]).unwrap();
            if reply["id"] == self.calls {
                return reply["result"].take();
            }
        }
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let parameters =
            json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", parameters)["result"]["value"].take()
    }
}

impl Drop for Browser {
    /// It ends when its pipe does.
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
