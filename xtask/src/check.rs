//! `cargo xtask test`

use std::env;
use std::process::Command;

use xtask::shell::{Run, say};
use xtask::{project, tools};

pub fn run() -> anyhow::Result<()> {
    say("Formatting");
    with_component("fmt")?.args(["--all", "--check"]).show()?;

    say("Lints: shell, Python and the chart");
    let linters = tools::linters()?;
    let lint = |program: &str, arguments: &str| {
        Command::new(linters.join(program)).args(arguments.split(' ')).current_dir(project()).show()
    };
    lint("shellcheck", "--external-sources --check-sourced .ci/run tests/rig/cluster.sh")?;
    lint("ruff", "check --no-cache --quiet")?;
    lint("mypy", "--strict --cache-dir=/dev/null xtask/conda.py")?;
    let mut helm = Command::new(tools::kubernetes()?.join("helm"));
    helm.args(["lint", "--strict", "--quiet", "--set=image.repository=aliquot"]);
    helm.arg(format!("--kube-version={}", tools::KUBERNETES_VERSION))
        .arg(project().join("charts/aliquot"))
        .show()?;

    say("Lints: Rust");
    with_component("clippy")?
        .args(["--workspace", "--all-targets", "--locked", "--", "-Dwarnings"])
        .show()?;

    // The release build is the one that goes into the image, and one build is all there is time for.
    say("Unit, property and cluster tests");
    super::cargo().args(["test", "--release", "--workspace", "--locked", "--no-fail-fast"]).show()
}

/// `cargo fmt` or `cargo clippy`, from conda-forge if the toolchain lacks it.
fn with_component(subcommand: &str) -> anyhow::Result<Command> {
    let mut cargo = super::cargo();
    if super::cargo().args([subcommand, "--version"]).read().is_err() {
        let bin = tools::conda("rust-1.95", &["rust=1.95"])?;
        cargo = Command::new(bin.join(format!("cargo-{subcommand}")));
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [bin.clone()].into_iter().chain(env::split_paths(&inherited));
        cargo.env("PATH", env::join_paths(path)?).env("CARGO", bin.join("cargo"));
        cargo.env("CARGO_TARGET_DIR", super::target().join("lint")).current_dir(project());
    }
    cargo.arg(subcommand);
    Ok(cargo)
}
