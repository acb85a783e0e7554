//! `cargo xtask pack` and `publish`: each architecture packs its part, and one machine publishes them all.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use oci_spec::image::Arch;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::shell::{Run, say};
use crate::{image, project, tools};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];

fn command_archive(architecture: &str) -> String {
    format!("aliquot-linux-{architecture}.tar.gz")
}

pub fn image_archive(parts: &Path, architecture: &str) -> PathBuf {
    parts.join(format!("image-{architecture}.tar"))
}

/// Writes the command's archive and the image of this machine's architecture into `parts`.
pub fn pack(binary: &Path, parts: &Path) -> anyhow::Result<()> {
    let architecture = Arch::default().to_string();
    fs::create_dir_all(parts)?;
    image::aliquot(binary, &image_archive(parts, &architecture))?;
    // krew refuses an archive with a link in it, and makes `kubectl-aliquot` itself.
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"]).arg(parts.join(command_archive(&architecture)));
    tar.arg("-C").arg(binary.parent().context("the binary is in no directory")?).arg("aliquot");
    tar.arg("-C").arg(project()).arg("LICENSE").show()
}

#[derive(clap::Args)]
pub struct Publication {
    /// The tag of the release, as in v0.1.0
    #[arg(long)]
    pub tag: String,
    /// Where the image and the chart go, as in HOST/OWNER. Sign in to it first
    #[arg(long)]
    pub registry: String,
    /// The address under which the files will be downloaded
    #[arg(long, value_name = "URL")]
    pub downloads: String,
    /// What `pack` wrote, on each architecture
    #[arg(long, value_name = "DIR")]
    pub parts: PathBuf,
    /// Where to write the files of the release
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

impl Publication {
    /// `launch` makes a command that can reach the registry.
    pub fn publish(&self, launch: impl Fn(&str) -> Command) -> anyhow::Result<()> {
        let chart = fs::read_to_string(project().join("charts/aliquot/Chart.yaml"))?;
        let agrees = |key| chart.lines().any(|line| line == format!("{key}: {VERSION}"));
        ensure!(
            self.tag == format!("v{VERSION}") && agrees("version") && agrees("appVersion"),
            "the tag {} is not the version in Cargo.toml and Chart.yaml; make them agree",
            self.tag
        );
        let is_packed = |it: &&str| image_archive(&self.parts, it).exists();
        let packed: Vec<_> = ARCHITECTURES.into_iter().filter(is_packed).collect();
        ensure!(!packed.is_empty(), "{} has no image; run `pack`", self.parts.display());
        fs::create_dir_all(&self.out)?;
        let programs = tools::publishers()?;
        let tool = |name: &str| launch(&programs.join(name).to_string_lossy());
        // What can fail by itself comes first, so that half a release is rarely pushed.
        self.write_files(&packed, &tool)?;
        self.push_image(&packed, &tool)?;
        let mut push = tool("helm");
        push.arg("push").arg(self.out.join(format!("aliquot-{VERSION}.tgz")));
        push.arg(format!("oci://{}/charts", self.registry));
        push.args(self.registry.starts_with("localhost:").then_some("--plain-http")).show()?;
        say(format_args!("Published {VERSION} for {}", packed.join(" and ")));
        Ok(())
    }

    fn repository(&self) -> String {
        format!("{}/aliquot", self.registry)
    }

    fn push_image(&self, packed: &[&str], tool: &impl Fn(&str) -> Command) -> anyhow::Result<()> {
        let (name, mut index) = (format!("{}:{VERSION}", self.repository()), tool("crane"));
        index.args(["index", "append", "--tag", &name]);
        for architecture in packed {
            let mut push = tool("crane");
            push.arg("push").arg(image_archive(&self.parts, architecture));
            index.args(["--manifest", push.arg(format!("{name}-{architecture}")).read()?.trim()]);
        }
        index.show()
    }

    fn write_files(&self, packed: &[&str], tool: &impl Fn(&str) -> Command) -> anyhow::Result<()> {
        let list_contents = |source: String, of: &str| {
            let mut syft = tool("syft");
            syft.env("SYFT_CHECK_FOR_APP_UPDATE", "false").args(["scan", "--quiet", &source]);
            syft.args(["--source-name=aliquot", "--source-version", VERSION, "--output=spdx-json"]);
            anyhow::Ok(fs::write(self.out.join(format!("aliquot-{of}.spdx.json")), syft.read()?)?)
        };
        list_contents(format!("file:{}", project().join("Cargo.lock").display()), "crates")?;
        let mut platforms = Vec::new();
        for architecture in packed {
            let (name, image) =
                (command_archive(architecture), image_archive(&self.parts, architecture));
            list_contents(
                format!("oci-archive:{}", image.display()),
                &format!("image-{architecture}"),
            )?;
            fs::copy(self.parts.join(&name), self.out.join(&name)).context(name.clone())?;
            platforms.push(json!({
                "selector": {"matchLabels": {"os": "linux", "arch": architecture}},
                "uri": format!("{}/{name}", self.downloads),
                "sha256": digest(&self.out.join(&name))?,
                "bin": "aliquot",
            }));
        }
        fs::write(self.out.join("aliquot.yaml"), format!("{:#}\n", self.krew_manifest(platforms)))?;
        self.package_chart(tool)?;

        let files = fs::read_dir(&self.out)?.flatten().map(|it| it.file_name());
        let mut names: Vec<_> = files.filter(|name| name != "SHA256SUMS").collect();
        names.sort();
        let line = |name: &_| {
            anyhow::Ok(format!(
                "{}  {}\n",
                digest(&self.out.join(name))?,
                Path::new(name).display()
            ))
        };
        let sums: String = names.iter().map(line).collect::<Result<_, _>>()?;
        Ok(fs::write(self.out.join("SHA256SUMS"), sums)?)
    }

    fn krew_manifest(&self, platforms: Vec<Value>) -> Value {
        json!({
            "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
            "kind": "Plugin",
            "metadata": {"name": "aliquot"},
            "spec": {
                "version": self.tag,
                "shortDescription": "See and diagnose shared GPUs",
                "description": "Shows who holds each GPU of a cluster that runs Aliquot, and why a pod waits.",
                "platforms": platforms,
            },
        })
    }

    /// The published chart knows where its image is.
    fn package_chart(&self, tool: &impl Fn(&str) -> Command) -> anyhow::Result<()> {
        let copy = tempfile::tempdir()?;
        Command::new("cp")
            .arg("-r")
            .arg(project().join("charts/aliquot"))
            .arg(copy.path())
            .show()?;
        let (chart, unset) = (copy.path().join("aliquot"), "\n  repository: \"\"\n");
        let values = fs::read_to_string(chart.join("values.yaml"))?;
        ensure!(values.contains(unset), "the chart's values have no empty image.repository");
        let set = format!("\n  repository: {}\n", self.repository());
        fs::write(chart.join("values.yaml"), values.replacen(unset, &set, 1))?;
        tool("helm").arg("package").arg(chart).arg("--destination").arg(&self.out).show()
    }
}

fn digest(file: &Path) -> anyhow::Result<String> {
    Ok(hex::encode(Sha256::digest(fs::read(file)?)))
}
