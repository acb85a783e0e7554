//! What `cargo xtask` and the cluster tests share: fetched programs, images and the test cluster.

pub mod cluster;
pub mod examples;
pub mod image;
pub mod shell;
pub mod tools;
pub mod workload;

use std::path::Path;

/// The root of the checkout.
pub fn project() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.parent().unwrap_or(manifest)
}
