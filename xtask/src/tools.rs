//! Programs from conda-forge, Debian and PyPI, unpacked into the user's cache. No system package changes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, os};

use anyhow::{Context, ensure};

use crate::shell::{Run, is_installed, say};

/// A folder of programs that come before the fetched ones, such as a Kubernetes built from source.
fn own_programs() -> Option<PathBuf> {
    env::var_os("TEST_PROGRAMS").and_then(|it| std::path::absolute(it).ok())
}

/// One that only that folder can have.
pub fn own_program(name: &str) -> anyhow::Result<PathBuf> {
    let found = own_programs().map(|folder| folder.join(name)).filter(|it| it.exists());
    found.with_context(|| format!("set TEST_PROGRAMS to a folder that has {name}"))
}

/// Any that conda-forge has can be asked for.
fn fetched_version() -> String {
    env::var("KUBERNETES_VERSION").unwrap_or("1.34.3".to_owned())
}

pub fn kubernetes_version() -> String {
    let said =
        own_program("kube-apiserver").and_then(|it| Command::new(it).arg("--version").read());
    let own =
        said.ok().and_then(|it| Some(it.split_once(" v")?.1.split(['+', '-']).next()?.to_owned()));
    own.map_or_else(fetched_version, |it| it.trim().to_owned())
}

/// The directories with Kubernetes and what it needs, the first choice first.
pub fn kubernetes() -> anyhow::Result<Vec<PathBuf>> {
    // With conda-forge's etcd 3.4.16, the API server can neither stream a list nor serve a consistent one from its cache.
    let etcd = is_installed("apt-get").then(|| debian("etcd-1", Wanted::Alone, &["etcd-server"]));
    let etcd = etcd.transpose()?.map(|root| root.join("usr/bin"));
    Ok(own_programs().into_iter().chain(etcd).chain([fetched_kubernetes()?]).collect())
}

pub fn kubernetes_program(name: &str) -> anyhow::Result<PathBuf> {
    own_program(name).or_else(|_| Ok(fetched_kubernetes()?.join(name)))
}

fn fetched_kubernetes() -> anyhow::Result<PathBuf> {
    let version = fetched_version();
    let parts = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
    let [server, node, client] = parts.each_ref().map(String::as_str);
    let specs = [server, node, client, "kubernetes-helm=4", "etcd", "runc", "openssl"];
    conda(&format!("kubernetes-{version}"), &specs)
}

/// The `bin` directory of the programs that publish a release.
pub fn publishers() -> anyhow::Result<PathBuf> {
    conda("publishers-1", &["crane", "syft=1", "kubernetes-helm=4"])
}

/// The `bin` directory of the linters for shell, Python and CUDA.
pub fn linters() -> anyhow::Result<PathBuf> {
    conda("linters-2", &["cppcheck=2", "shellcheck=0.11", "ruff=0.16", "mypy=2", "py-rattler"])
}

/// The same for the page, the workflows and the dependencies.
pub fn web_linters() -> anyhow::Result<PathBuf> {
    conda("web-linters-1", &["actionlint=1", "biome=2", "cargo-deny", "typescript"])
}

/// A directory with it and promtool, or an empty path if they are on `PATH`.
pub fn prometheus() -> anyhow::Result<PathBuf> {
    if is_installed("prometheus") && is_installed("promtool") {
        return Ok(PathBuf::new());
    }
    Ok(debian("prometheus-1", Wanted::ToRunHere, &["prometheus"])?.join("usr/bin"))
}

/// The program, and a search path with the libraries that the host lacks.
pub fn chromium() -> anyhow::Result<(PathBuf, OsString)> {
    if let Some(name) = ["chromium", "google-chrome"].into_iter().find(|name| is_installed(name)) {
        return Ok((name.into(), OsString::new()));
    }
    let root = debian("chromium-1", Wanted::ToRunHere, &["chromium-headless-shell"])?;
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    let libraries = env::join_paths([libraries.join("pulseaudio"), libraries])?;
    Ok((root.join("usr/lib/chromium/chromium-headless-shell"), libraries))
}

/// A root that holds containerd, the CNI plugins and busybox.
pub fn node_packages() -> anyhow::Result<PathBuf> {
    debian(
        "node-1",
        Wanted::Alone,
        &["containerd", "containernetworking-plugins", "busybox-static"],
    )
}

/// A root that holds a busybox which loads glibc, as that of the official image does.
pub fn dynamic_busybox() -> anyhow::Result<PathBuf> {
    debian("busybox-1", Wanted::Alone, &["busybox"])
}

/// A root that holds the libraries of Aliquot's image.
pub fn image_packages() -> anyhow::Result<PathBuf> {
    debian(
        "image-2",
        Wanted::Alone,
        &["libc6", "libgcc-s1", "libdrm2", "libdrm-amdgpu1", "libdrm-common"],
    )
}

/// A Python with these packages from PyPI.
pub fn python(name: &str, packages: &[&str]) -> anyhow::Result<PathBuf> {
    let home = cached(name, |home| {
        Command::new("python3").args(["-m", "venv"]).arg(home).read()?;
        Command::new(home.join("bin/pip"))
            .args(["install", "--quiet", "--no-cache-dir"])
            .args(packages)
            .read()
            .map(drop)
    })?;
    Ok(home.join("bin/python"))
}

/// Fills a directory of the cache once, also when several processes ask at the same time.
fn cached(name: &str, fill: impl FnOnce(&Path) -> anyhow::Result<()>) -> anyhow::Result<PathBuf> {
    let home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = home
        .or(env::home_dir().map(|home| home.join(".cache")))
        .context("set HOME")?
        .join("aliquot");
    fs::create_dir_all(&cache).with_context(|| format!("making {}", cache.display()))?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let directory = cache.join(name);
    if !directory.join(".done").exists() {
        say(format_args!("Fetching {name} into {}", cache.display()));
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fill(&directory)?;
        File::create(directory.join(".done"))?;
    }
    Ok(directory)
}

pub fn conda(name: &str, specs: &[&str]) -> anyhow::Result<PathBuf> {
    let prefix = cached(name, |prefix| {
        if is_installed("micromamba") {
            let mut create = Command::new("micromamba");
            create.args([
                "create",
                "--quiet",
                "--yes",
                "--channel",
                "conda-forge",
                "--root-prefix",
            ]);
            return create
                .arg(prefix.with_file_name("mamba"))
                .arg("--prefix")
                .arg(prefix)
                .args(specs)
                .read()
                .map(drop);
        }
        let rattler = cached("py-rattler", |target| {
            let mut pip = Command::new("python3");
            pip.args(["-m", "pip", "install", "--quiet", "py-rattler", "--target"]).arg(target);
            pip.read().map(drop).context("install micromamba, or pip for python3")
        })?;
        let mut python = Command::new("python3");
        python.env("PYTHONPATH", rattler).arg(crate::project().join("xtask/conda.py"));
        python.arg(prefix).args(specs).stdout(std::io::stderr()).show()
    })?;
    Ok(prefix.join("bin"))
}

/// Where scanners look for the packages of an image that has no dpkg.
pub const PACKAGE_RECORDS: &str = "var/lib/dpkg/status.d";

#[derive(PartialEq, Eq)]
enum Wanted {
    Alone,
    /// With those of their dependencies that the host lacks.
    ToRunHere,
}

fn debian(name: &str, wanted: Wanted, packages: &[&str]) -> anyhow::Result<PathBuf> {
    ensure!(
        is_installed("apt-get"),
        "{} come from Debian, and this host has no apt-get",
        packages.join(", ")
    );
    cached(name, |root| {
        let work = tempfile::tempdir()?;
        let mut options = vec!["-qq".to_owned(), "-oAPT::Sandbox::User=".to_owned()];
        let mut set = |key: &str, path: &str| {
            options.push(format!("-o{key}={}", work.path().join(path).display()))
        };
        set("Dir::State::lists", "lists");
        set("Dir::Cache", "cache");
        if let Some(sources) = newer_sources()?.filter(|_| wanted == Wanted::Alone) {
            fs::write(work.path().join("sources.list"), sources)?;
            set("Dir::Etc::sourcelist", "sources.list");
            set("Dir::Etc::sourceparts", "none");
        }
        for directory in ["lists/partial", "cache/archives/partial", "none"] {
            fs::create_dir_all(work.path().join(directory))?;
        }
        let debs = work.path().join("cache/archives");
        Command::new("apt-get").args(&options).arg("update").read()?;
        let verb = match wanted {
            Wanted::Alone => "download",
            Wanted::ToRunHere => {
                "install --download-only --no-install-recommends -oDebug::NoLocking=1"
            }
        };
        Command::new("apt-get")
            .args(&options)
            .args(verb.split(' '))
            .args(packages)
            .current_dir(&debs)
            .read()?;
        let files = fs::read_dir(debs)?.flatten().map(|entry| entry.path());
        for deb in files.filter(|file| file.extension().is_some_and(|it| it == "deb")) {
            Command::new("dpkg-deb").arg("--extract").arg(&deb).arg(root).read()?;
            let record = root.join(PACKAGE_RECORDS).join(deb.file_prefix().unwrap_or_default());
            fs::create_dir_all(root.join(PACKAGE_RECORDS))?;
            fs::write(record, Command::new("dpkg-deb").arg("--field").arg(deb).read()?)?;
        }
        // A host with no iproute2 can still set up the cluster's network.
        if let Some(busybox) = busybox(root) {
            fs::create_dir(root.join("spare"))?;
            os::unix::fs::symlink(busybox, root.join("spare/ip"))?;
        }
        Ok(())
    })
}

pub fn busybox(root: &Path) -> Option<PathBuf> {
    ["usr/bin/busybox", "bin/busybox"]
        .map(|path| root.join(path))
        .into_iter()
        .find(|path| path.exists())
}

/// Debian 12's containerd predates CDI, so there the next release is used, whose containerd runs
/// on the older libc. Any other host's own packages will do.
fn newer_sources() -> anyhow::Result<Option<String>> {
    if !fs::read_to_string("/etc/os-release")?.contains("VERSION_CODENAME=bookworm") {
        return Ok(None);
    }
    let format = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"];
    let targets = Command::new("apt-get").args(format).read()?;
    let mirror = targets.lines().find_map(|line| line.strip_suffix(" bookworm"));
    let mirror = mirror.context("apt's configuration names no Debian mirror")?;
    let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
    Ok(Some(format!("deb [signed-by={keyring} target=Packages] {mirror} trixie main\n")))
}
