//! Aliquot's image, and the three others that the test cluster needs because it pulls none.

mod oci;

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use oci::Image;
use serde_json::json;

use crate::shell::Run;
use crate::tools;

pub const NAME: &str = concat!("localhost/aliquot:", env!("CARGO_PKG_VERSION"));

/// glibc, for loading the host's NVML, and libdrm. It has no shell.
fn base() -> anyhow::Result<Image> {
    let is_needed = |path: &Path| {
        let is_library = path.iter().any(|part| part == "lib" || part == "lib64");
        is_library && path.iter().all(|part| part != "gconv")
            || path.starts_with("usr/share/libdrm")
            || path.ends_with("copyright")
    };
    let mut image = Image::default();
    image.tree(&tools::image_packages()?, is_needed)?;
    for directory in ["lib", "lib64"] {
        if !image.has(directory) {
            image.link(directory, format!("usr/{directory}"));
        }
    }
    Ok(image)
}

pub fn aliquot(binary: &Path, archive: &Path) -> anyhow::Result<()> {
    let mut image = base()?;
    image.file("usr/bin/aliquot", binary);
    image.file("usr/share/doc/aliquot/LICENSE", crate::project().join("LICENSE"));
    // Where the two labellers' own manifests look for them.
    image
        .link("usr/bin/gpu-feature-discovery", "aliquot")
        .link("root/k8s-node-labeller", "/usr/bin/aliquot");
    // GPU Feature Discovery gets the driver from NVIDIA's runtime, which its image asks for it.
    // That runtime also writes the loader's cache into /etc.
    image.link("etc/mtab", "/proc/self/mounts");
    let variables = ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=utility"];
    image.write(NAME, json!({"Entrypoint": ["/usr/bin/aliquot"], "Env": variables}), archive)
}

pub fn for_tests(binary: &Path, directory: &Path) -> anyhow::Result<()> {
    aliquot(binary, &directory.join("aliquot.tar"))?;

    let name = format!("localhost/kube-scheduler:v{}", tools::kubernetes_version());
    let mut scheduler = base()?;
    scheduler.file("usr/local/bin/kube-scheduler", tools::kubernetes()?.join("kube-scheduler"));
    scheduler.write(&name, json!({}), &directory.join("kube-scheduler.tar"))?;

    let program = tools::busybox(&tools::node_packages()?).context("no busybox was unpacked")?;
    let mut busybox = Image::default();
    for applet in Command::new(&program).arg("--list").read()?.lines() {
        busybox.link(format!("bin/{applet}"), "busybox");
    }
    busybox.file("bin/busybox", program);
    let config = json!({"Cmd": ["sleep", "inf"]});
    busybox.write("localhost/pause:test", config.clone(), &directory.join("pause.tar"))?;
    // Under the name that `examples/` use, so that they run unchanged.
    busybox.write("docker.io/library/busybox:1.37", config, &directory.join("busybox.tar"))
}
