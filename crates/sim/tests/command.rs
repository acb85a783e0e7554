//! `aliquot-sim MACHINE -- CMD`
#![cfg(test)]

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

#[test]
fn the_command_sees_the_machine_keeps_its_status_and_leaves_nothing_behind() {
    let machine =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/machines/workstation.json");
    let script = r#"test -e "${LD_LIBRARY_PATH%%:*}/libnvidia-ml.so.1" && printf %s "$ALIQUOT_HOST_ROOT"; exit 7"#;
    let output = Command::new(env!("CARGO_BIN_EXE_aliquot-sim"))
        .arg(machine)
        .args(["--", "sh", "-c", script])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(7));
    let root = Path::new(str::from_utf8(&output.stdout).unwrap());
    assert!(root.is_absolute());
    let began = Instant::now();
    while root.exists() {
        assert!(began.elapsed() < Duration::from_secs(60), "{} is still there", root.display());
        std::thread::yield_now();
    }
}
