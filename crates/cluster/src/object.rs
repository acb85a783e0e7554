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

/// Lists `count` pods, of which the reader may know only those that are `named`. `None` for no pod.
pub fn among_strangers(named: impl Iterator<Item = String>, count: usize) -> Option<String> {
    let mut names: Vec<_> = named.collect();
    names.sort();
    match count.saturating_sub(names.len()) {
        0 => {}
        1 => names.insert(0, "a pod of another namespace".to_owned()),
        count => names.insert(0, format!("{count} pods of other namespaces")),
    }
    (!names.is_empty()).then(|| abridged(&names, 8))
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
