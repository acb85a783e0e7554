//! Input past a limit of `docs/limits.md` is refused by name, before any work is done on it.
#![cfg(test)]

use std::fs::{self, File};
use std::process::Command;

enum Content {
    Text(String),
    /// So many bytes, which take no room on the disk.
    Sparse(u64),
}

#[test]
fn input_past_a_limit_is_refused_with_the_limit() {
    use Content::{Sparse, Text};
    let (plan, replay) = ("plan -f in", "replay --nodes in --pods in");
    let gfd = "label nvidia --dry-run --config-file in";
    let nested =
        |levels| Text(format!("kind: Pod\nspec: {}", "[".repeat(levels) + &"]".repeat(levels)));
    let doubling = (1..40).map(|at| format!("a{at}: &a{at} [*a{0}, *a{0}]\n", at - 1));
    let doubling = format!("kind: Pod\na0: &a0 x\n{}", doubling.collect::<String>());
    let replicas =
        "{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, spec: {replicas: 1000001}}";
    let cases = [
        (plan, Sparse((1 << 30) + 1), "at most 1 GiB"),
        (plan, nested(65), "at most 64 levels"),
        (plan, nested(1_000_000), "at most 64 levels"),
        (plan, Text(doubling), "at most 100000 values"),
        (plan, Text(replicas.into()), "at most 1000000 pods"),
        (replay, Sparse((256 << 20) + 1), "at most 256 MiB"),
        (
            replay,
            Text(format!(
                "sn,cpu_milli,memory_mib,gpu,model\n{}",
                (0..50_001).map(|at| format!("n{at},1,1,1,A\n")).collect::<String>()
            )),
            "50000",
        ),
        (gfd, Sparse((1 << 20) + 1), "at most 1 MiB"),
    ];
    for (words, content, limit) in cases {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("in");
        match content {
            Text(text) => fs::write(file, text).unwrap(),
            Sparse(size) => File::create(file).unwrap().set_len(size).unwrap(),
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
        let output = command.args(words.split(' ')).current_dir(&directory).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(limit), "{limit}: {message}");
    }
}
