//! What the operator's commands work out. The `aliquot` binary only prints it.

pub mod doctor;
pub mod live;
pub mod overview;
pub mod page;
pub mod plan;
pub mod snapshot;

/// The first few, and how many more there are.
pub fn abridged<T: AsRef<str>>(items: &[T], most: usize) -> String {
    let shown: Vec<_> = items.iter().take(most).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
