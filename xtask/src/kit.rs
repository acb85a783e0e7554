//! `cargo xtask kit`

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use xtask::shell::{Run, say};
use xtask::{project, tools};

pub fn check_gpu() -> anyhow::Result<()> {
    let cards = Command::new("nvidia-smi").arg("-L").read();
    cards.map(drop).context("the kit needs an NVIDIA GPU, with its driver and nvidia-smi")
}

pub fn run(binary: &Path, flags: &[String]) -> anyhow::Result<()> {
    let (kit, build) = (project().join("tests/kit"), tempfile::tempdir()?);
    let compiler = tools::conda("nvcc-12.9", &["cuda-nvcc=12.9", "cuda-cudart-static=12.9"])?;
    say("Building the kit's CUDA program");
    for (name, stream) in [("probe", "legacy"), ("probe_ptsz", "per-thread")] {
        let mut nvcc = Command::new(compiler.join("nvcc"));
        nvcc.arg("-ccbin")
            .arg(compiler.join(format!("{}-conda-linux-gnu-g++", std::env::consts::ARCH)));
        nvcc.args([
            "-O2",
            "-arch=all-major",
            "-Wno-deprecated-gpu-targets",
            "--default-stream",
            stream,
        ]);
        nvcc.arg(kit.join("probe.cu")).arg("-o").arg(build.path().join(name)).show()?;
    }
    // Each pins CUDA's libraries in its own way. vLLM brings PyTorch.
    let (vllm, jax) = (
        tools::python("vllm-1", &["vllm", "nvidia-ml-py"])?,
        tools::python("jax-1", &["jax[cuda12]"])?,
    );
    let mut python = Command::new(vllm);
    python.arg(kit.join("kit.py")).arg("--build").arg(build.path()).arg("--jax-python").arg(jax);
    if !flags.iter().any(|flag| flag.starts_with("--preload")) {
        python.arg("--aliquot").arg(binary);
    }
    python.args(flags).show()
}
