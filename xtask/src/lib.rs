//! What `cargo xtask` and the cluster tests share: fetched programs, images and the test cluster.

pub mod cluster;
pub mod examples;
pub mod image;
pub mod release;
pub mod shell;
pub mod tools;
pub mod workload;

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn project() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.parent().unwrap_or(manifest)
}

/// For a test: the `aliquot` that `cargo test --workspace` builds in the directory above it.
pub fn tested_binary() -> PathBuf {
    let test = env::current_exe().unwrap_or_default();
    test.ancestors().nth(2).unwrap_or(&test).join("aliquot")
}
