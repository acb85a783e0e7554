//! What is read or written alike for every kind of object.

use aliquot_model::{Host, Mib, Quantity, Record, RecordError};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

pub fn namespace(metadata: &ObjectMeta) -> String {
    metadata.namespace.clone().filter(|it| !it.is_empty()).unwrap_or_else(|| "default".to_owned())
}

pub fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|it| it.controller == Some(true))
}

/// The API server stores no malformed quantity.
pub fn thousandths(written: &Written) -> u128 {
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
pub fn record<R: Record>(metadata: &ObjectMeta) -> Option<Result<R, RecordError>> {
    metadata.annotations.as_ref()?.get(R::NAME).map(|text| R::decode(text))
}
