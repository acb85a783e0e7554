//! Writes a one-layer OCI image archive. The same files always give the same bytes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

enum Entry {
    Directory,
    File { source: PathBuf },
    Link { target: PathBuf },
}

/// Paths in the image have no leading slash.
#[derive(Default)]
pub struct Image(BTreeMap<PathBuf, Entry>);

impl Image {
    fn add(&mut self, path: &Path, entry: Entry) -> &mut Self {
        for parent in path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            self.0.entry(parent.to_owned()).or_insert(Entry::Directory);
        }
        self.0.insert(path.to_owned(), entry);
        self
    }

    pub fn file(&mut self, path: impl AsRef<Path>, source: impl Into<PathBuf>) -> &mut Self {
        self.add(path.as_ref(), Entry::File { source: source.into() })
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) -> &mut Self {
        self.add(path.as_ref(), Entry::Link { target: target.into() })
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(Path::new(path))
    }

    /// Adds the files and links under `root` that `wanted` accepts.
    pub fn tree(
        &mut self,
        root: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> anyhow::Result<&mut Self> {
        let mut pending = vec![root.to_owned()];
        while let Some(source) = pending.pop() {
            let path = source.strip_prefix(root)?;
            if source.is_dir() && !source.is_symlink() {
                pending.extend(fs::read_dir(&source)?.flatten().map(|entry| entry.path()));
            } else if wanted(path) {
                match fs::read_link(&source) {
                    Ok(target) => self.link(path, target),
                    Err(_) => self.file(path, &source),
                };
            }
        }
        Ok(self)
    }

    /// `config` has the OCI keys, such as `Entrypoint`.
    pub fn write(&self, name: &str, mut config: Value, archive: &Path) -> anyhow::Result<()> {
        let mut out = Builder::new(Vec::new());
        let mut blob = |kind: &str, content: &[u8]| {
            let digest = hex::encode(Sha256::digest(content));
            append(&mut out, format!("blobs/sha256/{digest}"), content)?;
            let media_type = format!("application/vnd.oci.image.{kind}");
            anyhow::Ok(
                json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": content.len()}),
            )
        };
        let layer = blob("layer.v1.tar", &self.layer()?)?;
        let variables = config["Env"].as_array().into_iter().flatten().cloned();
        config["Env"] = variables.chain([json!("PATH=/usr/local/bin:/usr/bin:/bin")]).collect();
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config = json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs});
        let config = blob("config.v1+json", config.to_string().as_bytes())?;
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer]});
        let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        let tag = name.rsplit(':').next();
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});

        let path =
            |blob: &Value| blob["digest"].as_str().map(|it| it.replace("sha256:", "blobs/sha256/"));
        let files = [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            // For `docker load` and crane, which look for this one.
            (
                "manifest.json",
                json!([{"Config": path(&config), "RepoTags": [name], "Layers": [path(&layer)]}]),
            ),
        ];
        for (file, content) in files {
            append(&mut out, file, content.to_string().as_bytes())?;
        }
        fs::write(archive, out.into_inner()?)
            .with_context(|| format!("writing {}", archive.display()))
    }

    fn layer(&self) -> anyhow::Result<Vec<u8>> {
        let mut layer = Builder::new(Vec::new());
        for (path, entry) in &self.0 {
            match entry {
                Entry::Directory => {
                    layer.append_data(&mut header(EntryType::Directory, 0), path, &[][..])?
                }
                Entry::Link { target } => {
                    layer.append_link(&mut header(EntryType::Symlink, 0), path, target)?
                }
                Entry::File { source } => {
                    let content = fs::read(source)
                        .with_context(|| format!("reading {}", source.display()))?;
                    append(&mut layer, path, &content)?;
                }
            }
        }
        Ok(layer.into_inner()?)
    }
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

fn append(
    archive: &mut Builder<Vec<u8>>,
    path: impl AsRef<Path>,
    content: &[u8],
) -> std::io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, content.len()), path, content)
}
