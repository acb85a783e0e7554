//! Turns Kubernetes objects into core values. It calls no API.

pub mod budget;
pub mod claim;
pub mod cordon;
pub mod kubelet;
pub mod mistakes;
pub mod node;
pub mod pod;
pub mod quota;
pub mod slice;
pub mod spec;
pub mod view;
pub mod workload;

use aliquot_core::quantity::Quantity;
use aliquot_core::record::{Record, RecordError};
use aliquot_core::units::{Host, Mib};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// The variable from which NVIDIA's container runtime learns what to give a container.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// As in HAMi, `nvidia.com/priority` becomes this variable, which a container may also set itself.
pub const TASK_PRIORITY: &str = "CUDA_TASK_PRIORITY";

/// Carries a token to an agent through the API server's proxy, which drops `Authorization`.
pub const TOKEN_HEADER: &str = "x-aliquot-token";

/// The settings' key in the chart's ConfigMap.
pub const SETTINGS_KEY: &str = "gpus.yaml";

pub fn namespace(metadata: &ObjectMeta) -> String {
    metadata.namespace.clone().filter(|it| !it.is_empty()).unwrap_or_else(|| "default".to_owned())
}

/// The API server stores no malformed quantity.
fn thousandths(written: &Written) -> u128 {
    written.0.parse::<Quantity>().map_or(0, |it| it.thousandths())
}

/// `amount` gives the thousandths of a resource.
pub fn host(amount: impl Fn(&str) -> u128) -> Host {
    let cut = |amount: u128| amount.try_into().unwrap_or(u64::MAX);
    Host { millicores: cut(amount("cpu")), memory: Mib::within_bytes(cut(amount("memory") / 1000)) }
}

/// The first few, and how many more there are.
pub fn abridged<T: AsRef<str>>(items: &[T], most: usize) -> String {
    let shown: Vec<_> = items.iter().take(most).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The API server refuses an event with a longer note.
pub fn event_note(text: &str) -> Option<String> {
    Some(text[..text.floor_char_boundary(1024)].to_owned())
}

/// The record that an object carries, if it carries one.
fn record<R: Record>(metadata: &ObjectMeta) -> Option<Result<R, RecordError>> {
    metadata.annotations.as_ref()?.get(R::NAME).map(|text| R::decode(text))
}
