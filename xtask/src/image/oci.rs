//! Writes a one-layer OCI image archive. The same files always give the same bytes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oci_spec::image::{
    ANNOTATION_REF_NAME, Config, Descriptor, ImageConfigurationBuilder, ImageIndexBuilder,
    ImageManifestBuilder, MediaType, OciLayoutBuilder, RootFsBuilder, SCHEMA_VERSION, Sha256Digest,
};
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
    pub fn write(&self, name: &str, config: Value, archive: &Path) -> anyhow::Result<()> {
        let mut out = Builder::new(Vec::new());
        let mut blob = |kind: MediaType, content: &[u8]| {
            let digest: Sha256Digest = hex::encode(Sha256::digest(content)).parse()?;
            let path = format!("blobs/sha256/{}", digest.digest());
            append(&mut out, &path, content)?;
            anyhow::Ok((Descriptor::new(kind, content.len() as u64, digest), path))
        };
        let (layer, layer_path) = blob(MediaType::ImageLayer, &self.layer()?)?;
        let mut config: Config = serde_json::from_value(config)?;
        let variables = config.env().iter().flatten().cloned();
        config
            .set_env(Some(variables.chain(["PATH=/usr/local/bin:/usr/bin:/bin".into()]).collect()));
        let rootfs = RootFsBuilder::default().diff_ids([layer.digest().to_string()]).build()?;
        let config = ImageConfigurationBuilder::default().config(config).rootfs(rootfs).build()?;
        let (config, config_path) = blob(MediaType::ImageConfig, config.to_string()?.as_bytes())?;
        let manifest = ImageManifestBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .media_type(MediaType::ImageManifest);
        let manifest = manifest.config(config).layers([layer]).build()?;
        let (mut manifest, _) = blob(MediaType::ImageManifest, manifest.to_string()?.as_bytes())?;
        let names = [
            ("io.containerd.image.name", name),
            (ANNOTATION_REF_NAME, name.rsplit(':').next().unwrap_or(name)),
        ];
        manifest.set_annotations(Some(names.map(|(key, it)| (key.into(), it.into())).into()));
        let index = ImageIndexBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .manifests([manifest])
            .build()?;

        // As values, their maps are sorted.
        let files = [
            (
                "oci-layout",
                json!(OciLayoutBuilder::default().image_layout_version("1.0.0").build()?),
            ),
            ("index.json", json!(index)),
            // For `docker load` and crane, which look for this one.
            (
                "manifest.json",
                json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}]),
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
