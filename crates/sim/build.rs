//! Builds the stand-in library, which `aliquot-sim` carries inside itself.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=drivers/src");
    // It has no dependencies, so rustc alone will do.
    let status = Command::new(env::var("RUSTC")?)
        .args([
            "drivers/src/lib.rs",
            "--crate-type=cdylib",
            "--crate-name=drivers",
            "--edition=2024",
        ])
        .args(["-O", "-Cstrip=symbols", "-Cpanic=abort"])
        .args(["--target", &env::var("TARGET")?, "-o"])
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("drivers.so"))
        .status()?;
    if status.success() { Ok(()) } else { Err("the stand-in library did not build".into()) }
}
