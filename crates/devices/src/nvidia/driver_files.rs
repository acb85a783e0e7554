//! Finds the NVIDIA driver's libraries, programs and hooks that a container needs.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use aliquot_model::Problem;

use super::chroot;
use crate::cdi::{Edits, Mount, Spec};
use crate::host::HostRoot;

const SPEC_DIRECTORIES: [&str; 2] = ["/var/run/cdi", "/etc/cdi"];
const FOR_WORKLOADS: &str = "nvidia.com/gpu";
/// It lacks the files by which Vulkan, EGL and OpenCL find the driver.
const FOR_MANAGEMENT: &str = "management.nvidia.com/gpu";
const TOOLKITS: [&str; 3] =
    ["/usr/local/nvidia/toolkit/nvidia-ctk", "/usr/bin/nvidia-ctk", "/usr/local/bin/nvidia-ctk"];

/// Where CUDA images look for a driver that is mounted as one folder.
const FOLDER_IN_CONTAINER: &str = "/usr/local/nvidia";

/// `nvidia-ctk` takes seconds, so a failing one is not run at every discovery.
const GENERATE_RETRY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DriverFiles {
    generated: Option<(Instant, Result<Edits, String>)>,
}

impl DriverFiles {
    /// The first source that is there and not stale. The roots are paths on the host.
    pub fn find(
        &mut self,
        host: &HostRoot,
        root: &Path,
        dev_root: &Path,
    ) -> Result<Edits, Problem> {
        if let Some(edits) = from_specs(host, FOR_WORKLOADS) {
            return Ok(edits);
        }
        let last_resort = || from_specs(host, FOR_MANAGEMENT).or_else(|| from_folder(host, root));
        let Some(toolkit) = TOOLKITS.into_iter().find(|toolkit| host.has(toolkit)) else {
            let cause =
                "the host has no up-to-date nvidia.com/gpu CDI spec, and no nvidia-ctk to make one";
            return last_resort()
                .ok_or_else(|| Problem::new(cause, "install the NVIDIA Container Toolkit"));
        };
        let kept = self.generated.take().filter(|(made, outcome)| match outcome {
            Ok(edits) => is_current(host, edits),
            Err(_) => made.elapsed() < GENERATE_RETRY,
        });
        let fresh = || (Instant::now(), generate(host, toolkit, root, dev_root));
        let (_, outcome) = self.generated.insert(kept.unwrap_or_else(fresh));
        outcome.clone().or_else(|failure| last_resort().ok_or(Problem::without_remedy(failure)))
    }
}

/// The driver's files have its version in their names, so an upgrade takes the old ones away.
fn is_current(host: &HostRoot, edits: &Edits) -> bool {
    let files = edits.mounts.iter().map(|mount| &mount.host_path);
    let mut needed = files.chain(edits.hooks.iter().map(|hook| &hook.path));
    !edits.mounts.is_empty() && needed.all(|path| host.has(path))
}

fn from_specs(host: &HostRoot, kind: &str) -> Option<Edits> {
    let mut specs = Vec::new();
    for directory in SPEC_DIRECTORIES {
        let is_spec = |name: &String| name.ends_with(".yaml") || name.ends_with(".json");
        let is_ours = |name: &String| name.starts_with(crate::cdi::SPEC_PREFIX);
        for name in host.names(directory).into_iter().filter(|name| is_spec(name) && !is_ours(name))
        {
            let text = fs::read(host.locate(Path::new(directory).join(name))).unwrap_or_default();
            specs.extend(serde_saphyr::from_slice::<Spec>(&text));
        }
    }
    let of_kind = specs.into_iter().filter(|spec| spec.kind == kind);
    of_kind.map(|spec| spec.container_edits).find(|edits| is_current(host, edits))
}

fn generate(host: &HostRoot, toolkit: &str, root: &Path, dev_root: &Path) -> Result<Edits, String> {
    let mut arguments = ["cdi", "generate"].map(OsStr::new).to_vec();
    if root != Path::new("/") {
        let (root, dev_root) = (root.as_os_str(), dev_root.as_os_str());
        arguments.extend([OsStr::new("--driver-root"), root, OsStr::new("--dev-root"), dev_root]);
    }
    let failed = |cause: &dyn std::fmt::Display| {
        format!("`{toolkit} cdi generate` failed on the host: {cause}")
    };
    let output =
        chroot::run(host, Path::new("/"), toolkit, &arguments).map_err(|error| failed(&error))?;
    let spec: Spec =
        serde_saphyr::from_slice(&output).map_err(|error| failed(&error.without_snippet()))?;
    Some(spec.container_edits)
        .filter(|edits| is_current(host, edits))
        .ok_or_else(|| failed(&"it names files that the host lacks"))
}

/// A driver root with no `usr` holds the driver and nothing else, as on GKE.
fn from_folder(host: &HostRoot, root: &Path) -> Option<Edits> {
    let mounts = vec![Mount::read_only(root, FOLDER_IN_CONTAINER)];
    (!host.has(root.join("usr"))).then(|| Edits { mounts, ..Edits::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(kind: &str, library: &str) -> String {
        format!(
            "cdiVersion: 1.0.0\nkind: {kind}\ndevices: [{{name: all}}]\ncontainerEdits:\n  \
             deviceNodes: [{{path: /dev/nvidia0}}]\n  \
             mounts: [{{hostPath: /usr/{library}, containerPath: /usr/{library}}}]\n"
        )
    }

    #[test]
    fn the_first_spec_that_is_not_stale_gives_its_files_and_none_of_its_cards() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let find = || {
            DriverFiles::default().find(&HostRoot::new(root.path()), Path::new("/"), Path::new("/"))
        };
        write("usr/libcuda.so.570", "");
        write("var/run/cdi/broken.yaml", "{");
        write("var/run/cdi/nvidia.yaml", &spec("nvidia.com/gpu", "libcuda.so.550"));
        write("var/run/cdi/other.yaml", &spec("example.com/nic", "libcuda.so.570"));
        assert!(find().unwrap_err().to_string().contains("install the NVIDIA Container Toolkit"));

        write("etc/cdi/management.yaml", &spec("management.nvidia.com/gpu", "libcuda.so.570"));
        let edits = find().unwrap();
        assert_eq!(edits.mounts[0].host_path, Path::new("/usr/libcuda.so.570"));
        assert!(edits.device_nodes.is_empty());
    }
}
