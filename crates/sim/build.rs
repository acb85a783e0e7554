//! Builds the stand-in libraries, which `aliquot-sim` carries inside itself.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// What the real driver of that version answers to `cuGetProcAddress`. Not every version was tried,
/// so each is the lowest at which that answer was seen.
const LOOKUPS: &str = include_str!("cuda/proc-address-595.45.04.tsv");

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=drivers/src\ncargo::rerun-if-changed=cuda/src");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("lookups.rs"), lookups()?)?;
    // The real one has this name, and binds to its own symbols.
    for (name, flags) in
        [("drivers", None), ("cuda", Some("-Clink-arg=-Wl,-Bsymbolic,-soname,libcuda.so.1"))]
    {
        // They have no dependencies, so rustc alone will do.
        let status = Command::new(env::var("RUSTC")?)
            .args([&format!("{name}/src/lib.rs"), "--crate-name", name, "--crate-type=cdylib"])
            .args(["--edition=2024", "--cfg=stand_in", "-O", "-Cstrip=symbols", "-Cpanic=abort"])
            .args(flags)
            .args(["--target", &env::var("TARGET")?, "-o"])
            .arg(out.join(format!("{name}.so")))
            .status()?;
        status.success().then_some(()).ok_or("a stand-in library did not build")?;
    }
    Ok(())
}

/// The lookup table as code, and a function that refuses for each symbol that is not simulated.
fn lookups() -> Result<String, Box<dyn Error>> {
    let (mut rows, mut symbols) = (String::new(), BTreeSet::new());
    for line in LOOKUPS.lines().skip(1) {
        let (name, columns) = line.split_once('\t').ok_or("a row has no tab")?;
        for (column, is_per_thread) in columns.split('\t').zip([false, true]) {
            for (version, symbol) in column.split(' ').filter_map(|it| it.split_once('=')) {
                rows += &format!("({name:?}, {is_per_thread}, {version}, exported::{symbol}),\n");
                symbols.insert(symbol);
            }
        }
    }
    let sources = fs::read_dir("cuda/src")?.map(|file| fs::read_to_string(file?.path()));
    let sources = sources.collect::<Result<String, _>>()?;
    let simulated: BTreeSet<_> =
        sources.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
    let refusing = symbols
        .difference(&simulated)
        .map(|symbol| format!("[{symbol}] () => Err(NOT_SUPPORTED);\n"));
    let declared = symbols.iter().map(|symbol| format!("pub fn {symbol}();\n"));
    Ok(format!(
        "calls! {{ {} }} mod exported {{ unsafe extern \"C\" {{ {} }} }} static TABLE: &[Row] = &[{rows}];",
        refusing.collect::<String>(),
        declared.collect::<String>(),
    ))
}
