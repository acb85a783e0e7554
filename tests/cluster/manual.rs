//! Runs the manual's examples in order, as they are written.

use std::fs;

use xtask::shell::Run;
use xtask::{examples, tools};

use crate::testbed::{Testbed, setup};

const PAGES: [&str; 4] = ["install", "share", "troubleshoot", "operate"];

/// The test cluster has no registry, and is given the image by the code behind the first.
const NOT_RUN: [&str; 2] = ["cargo xtask image", "skopeo "];

/// They run until they are stopped.
const ENDLESS: [&str; 2] = ["--watch", "dashboard"];

fn blocks<'a>(page: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    let opening = format!("{language}\n");
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(&opening))
}

#[test]
fn every_example_of_the_manual_works() {
    let Some(testbed) = Testbed::before_install(&setup(examples::machine().unwrap())) else {
        return;
    };
    let values: serde_json::Value = serde_saphyr::from_slice(
        &fs::read(xtask::project().join("charts/aliquot/values.yaml")).unwrap(),
    )
    .unwrap();
    let stock = values["scheduler"]["kubeSchedulerImage"]["repository"].as_str().unwrap();
    testbed.shell(&format!(
        "ctr images tag localhost/kube-scheduler:v{0} {stock}:v{0}",
        tools::kubernetes_version()
    ));
    let mut count = 0;
    for page in PAGES {
        let text = fs::read_to_string(xtask::project().join(format!("docs/{page}.md"))).unwrap();
        let text = text.replace("\\\n", "").replace("REGISTRY", "localhost");
        let mut printed = String::new();
        for line in blocks(&text, "sh").flat_map(str::lines) {
            let line = line.split(" #").next().unwrap();
            if NOT_RUN.iter().any(|start| line.starts_with(start)) {
                continue;
            }
            let script = match ENDLESS.iter().any(|word| line.contains(word)) {
                true => format!("timeout 3 {line} | grep ."),
                // `source` succeeds also on nothing.
                false if line.starts_with("source") => format!("{line} && complete -p aliquot"),
                false => line.to_owned(),
            };
            // A person takes a moment between two lines, in which the pods start.
            let run = || {
                testbed
                    .command("bash")
                    .current_dir(xtask::project())
                    .args(["-c", &script])
                    .read()
                    .map(Some)
            };
            printed += &testbed.until(line, run).unwrap();
            count += 1;
        }
        for line in blocks(&text, "text").flat_map(str::lines) {
            assert!(
                printed.contains(line),
                "{page}.md shows {line:?}, which is not in:\n{printed}"
            );
        }
        for manifest in blocks(&text, "yaml") {
            let has_it = |file: &_| fs::read_to_string(file).is_ok_and(|it| it.contains(manifest));
            let mut files =
                fs::read_dir(examples::directory()).unwrap().map(|it| it.unwrap().path());
            assert!(files.any(|it: std::path::PathBuf| has_it(&it)), "no example has {manifest}");
        }
    }
    assert!(count > 20, "only {count} examples were found");
}
