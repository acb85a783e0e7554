//! Writes what each GPU quota has spent into its status, which `kubectl get quota` shows.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_cluster::object::{namespace, thousandths};
use aliquot_cluster::quota;
use aliquot_placement::Allowance;
use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::store;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use crate::context::Scheduler;

/// Each write can make the API server's own check of a new pod start over, so they are few.
const PERIOD: Duration = Duration::from_secs(3);

pub async fn publish_use(scheduler: &Scheduler) -> anyhow::Result<()> {
    let (quotas, writer) = store::<ResourceQuota>();
    let passes = async {
        loop {
            sleep(PERIOD).await;
            let spent = scheduler.state().quota_use();
            for object in quotas.state() {
                let (namespace, name) = (namespace(&object.metadata), object.name_any());
                let own = spent
                    .get(&namespace)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter(|it| it.quota == name);
                let used: BTreeMap<_, _> =
                    own.filter_map(|it| correction(scheduler, &object, it)).collect();
                if used.is_empty() {
                    continue;
                }
                let api = Api::<ResourceQuota>::namespaced(scheduler.client.clone(), &namespace);
                let patch = Patch::Merge(json!({"status": {"used": used}}));
                if let Err(error) = api.patch_status(&name, &PatchParams::default(), &patch).await {
                    tracing::warn!(namespace, name, %error, "writing a quota's use failed");
                }
            }
        }
    };
    tokio::select! {
        ended = aliquot_daemon::mirror(Api::all(scheduler.client.clone()), "", writer, || ()) => ended,
        ended = passes => ended,
    }
}

fn correction<'a>(
    scheduler: &Scheduler,
    object: &ResourceQuota,
    allowance: &'a Allowance,
) -> Option<(&'a str, Quantity)> {
    let (key, status) = (&allowance.cap.key, object.status.as_ref()?);
    let hard = status.hard.as_ref()?.get(key)?;
    let used = Quantity(quota::used(&scheduler.options.rules.dialects, allowance, &hard.0)?);
    let shown = status.used.as_ref().and_then(|it| it.get(key));
    (shown.map(thousandths) != Some(thousandths(&used))).then_some((key, used))
}
