//! The agent's own look at a host, taken once and with no cluster.

use std::path::{Path, PathBuf};

use aliquot_core::finding::{Check, Finding};
use aliquot_core::settings::Settings;
use aliquot_devices::HostRoot;

use crate::kubelet::rivals;
use crate::runtime;
use crate::survey::{Circumstances, Surveyor};
use crate::tenants::Tenants;

pub async fn examine(
    host: &HostRoot,
    nvidia_driver_root: Option<PathBuf>,
    runtime_socket: Option<&Path>,
) -> Vec<Finding> {
    let (runtime, tenants) = (runtime::probe(host, runtime_socket).await, Tenants::default());
    let rivals = rivals::find(host, &tenants.dialects, &tenants.pods).await;
    let circumstances =
        Circumstances { runtime, pause: None, settings: Ok(Settings::default()), tenants };
    let (survey, status) = Surveyor::new(host, nvidia_driver_root).survey(circumstances);
    let is_bare = survey.gpus.is_empty() && status.findings.is_empty();
    let bare =
        Check::Driver.problem("this host has no GPU", "see what `aliquot discover` looked for");
    let faults =
        survey.gpus.iter().filter_map(|gpu| Finding::of_card(&gpu.device, &status.findings));
    let found: Vec<_> = faults.chain(rivals).chain(is_bare.then_some(bare)).collect();
    // From here it cannot be seen whether the chart names one.
    let soften = |it: Finding| {
        let is_unsure = it.check == Check::RuntimeClass;
        it.only_warning_if(is_unsure)
    };
    status.findings.into_iter().chain(found).map(soften).collect()
}
