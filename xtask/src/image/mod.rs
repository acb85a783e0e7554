//! Aliquot's image, and the others that the test cluster needs because it pulls none.

mod oci;

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use oci::Image;
use serde_json::json;

use crate::shell::Run;
use crate::tools;

pub const NAME: &str = concat!("localhost/aliquot:", env!("CARGO_PKG_VERSION"));

/// A static busybox, which is also the sandbox image, and one with an `/etc/ld.so.preload` of its own.
pub const STATIC: &str = "localhost/pause:test";
pub const PRELOADING: &str = "localhost/preloading:test";

/// glibc, for loading the host's NVML, and libdrm. It has no shell.
fn base() -> anyhow::Result<Image> {
    libraries(|path| {
        let is_library = path.iter().any(|part| part == "lib" || part == "lib64");
        is_library && path.iter().all(|part| part != "gconv")
            || path.starts_with("usr/share/libdrm")
            || path.starts_with(tools::PACKAGE_RECORDS)
            || path.ends_with("copyright")
    })
}

fn libraries(is_needed: impl Fn(&Path) -> bool) -> anyhow::Result<Image> {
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
    scheduler.file("usr/local/bin/kube-scheduler", tools::kubernetes_program("kube-scheduler")?);
    scheduler.write(&name, json!({}), &directory.join("kube-scheduler.tar"))?;

    let program = |root: &Path| tools::busybox(root).context("no busybox was unpacked");
    let (fixed, dynamic) =
        (program(&tools::node_packages()?)?, program(&tools::dynamic_busybox()?)?);
    let applets = Command::new(&fixed).arg("--list").read()?;
    let write = |mut image: Image, program: &Path, name: &str, archive: &str| {
        for applet in applets.lines() {
            image.link(format!("bin/{applet}"), "busybox");
        }
        image.file("bin/busybox", program);
        image.write(name, json!({"Cmd": ["sleep", "inf"]}), &directory.join(archive))
    };
    write(Image::default(), &fixed, STATIC, "pause.tar")?;
    let mut preloading = busybox_libraries()?;
    let list = directory.join("ld.so.preload");
    std::fs::write(&list, "libm.so.6\n")?;
    preloading.file("etc/ld.so.preload", list);
    write(preloading, &dynamic, PRELOADING, "preloading.tar")?;
    // Under the name that `examples/` use, so that they run unchanged.
    write(busybox_libraries()?, &dynamic, "docker.io/library/busybox:1.37", "busybox.tar")
}

/// Like the official image, it has no `libdl.so.2`.
fn busybox_libraries() -> anyhow::Result<Image> {
    let is_needed = |name: &str| {
        ["ld-linux", "libc.so", "libm.so", "libresolv.so"].iter().any(|it| name.starts_with(it))
    };
    libraries(|path| path.file_name().is_some_and(|name| is_needed(&name.to_string_lossy())))
}
