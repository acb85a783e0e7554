//! Formatting, and each language's linters.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use xtask::shell::{Run, say};
use xtask::{project, tools};

pub fn run() -> anyhow::Result<()> {
    say("Formatting");
    with_component("fmt")?.args(["--all", "--check"]).show()?;

    say("Lints: shell, Python, CUDA and the chart");
    let linters = tools::linters()?;
    let lint = |program: &str, arguments: &str| {
        Command::new(linters.join(program)).args(arguments.split(' ')).current_dir(project()).show()
    };
    lint("shellcheck", "--external-sources --check-sourced .ci/run tests/rig/cluster.sh")?;
    lint("ruff", "check --no-cache --quiet")?;
    lint("mypy", "--strict --cache-dir=/dev/null xtask/conda.py")?;
    lint_cuda(&linters, "tests/kit/probe.cu")?;
    let mut helm = Command::new(tools::kubernetes_program("helm")?);
    helm.args(["lint", "--strict", "--quiet", "--set=image.repository=aliquot"]);
    helm.arg(format!("--kube-version={}", tools::kubernetes_version()))
        .arg(project().join("charts/aliquot"))
        .show()?;

    say("Lints: the page, the workflows and the dependencies");
    let web = tools::web_linters()?;
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths([web.clone(), linters].into_iter().chain(env::split_paths(&inherited)))?;
    for line in [
        "biome lint --error-on-warnings crates/inspect/src/page",
        "tsc --noEmit --allowJs --checkJs --strict --target es2022 --moduleDetection force crates/inspect/src/page/page.js",
        "actionlint .github/workflows/test.yaml .github/workflows/release.yaml",
        // The advisories change with no commit, so a workflow checks them each week.
        "cargo-deny --locked --log-level error check bans licenses sources",
    ] {
        let mut linter = Command::new("env");
        // conda-forge's tsc finds itself by that variable.
        linter.args(line.split(' ')).env("PATH", &path).env("CONDA_PREFIX", web.join(".."));
        linter.current_dir(project()).show()?;
    }

    say("Lints: Rust");
    // `--all-targets` leaves out the two that a plain `cargo test` does, even if they are named too.
    for targets in [&["--all-targets"][..], &["--test=limiter", "--test=cluster"]] {
        let mut clippy = with_component("clippy")?;
        clippy.args(["--workspace", "--locked"]).args(targets).args(["--", "-Dwarnings"]).show()?;
    }
    Ok(())
}

/// cppcheck cannot read a launch's `<<<grid>>>`, so it gets a copy with none.
fn lint_cuda(linters: &Path, source: &str) -> anyhow::Result<()> {
    let text = fs::read_to_string(project().join(source))?;
    let plain = text.split("<<<").map(|part| part.split_once(">>>").map_or(part, |it| it.1));
    let copy = tempfile::NamedTempFile::with_suffix(".cpp")?;
    fs::write(&copy, format!("#line 1 {source:?}\n{}", plain.collect::<String>()))?;
    let flags = ["--quiet", "--error-exitcode=1", "--enable=warning"];
    Command::new(linters.join("cppcheck")).args(flags).arg(copy.path()).show()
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
