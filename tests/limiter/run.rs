//! `aliquot run`

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use crate::compute::assert_percents;
use crate::workers::*;

fn run(host: &Host, flags: &str) -> Command {
    let binary = Path::new(Worker::PROGRAM).with_file_name("aliquot");
    let mut command = host.native().command(binary);
    command
        .arg("run")
        .args(flags.split_whitespace())
        .arg("--")
        .env("TMPDIR", host.root().join("not-there-yet"));
    command
}

#[test]
fn both_caps_hold_on_every_card_and_for_children() {
    let (_alone, host) = (alone(), Host::new());
    let mut command = run(&host, "--memory 1Gi --compute 25");
    command.args(["sh", "-c", Worker::PROGRAM]).env("CUDA_VISIBLE_DEVICES", "1");
    let mut worker = Worker::new(&mut command).then(START);
    assert_eq!((worker.fill_up(), host.used_mib(1)), (1024 - CONTEXT_MIB, 1024));
    let mut workers = [load(worker, "long")];
    assert_percents(&mut workers, &[25.0]);
    workers[0].send("exit");

    let mut uncapped = Worker::new(run(&host, "--compute 25").arg(Worker::PROGRAM)).then(START);
    assert_eq!(uncapped.free_and_total(), [CARD_MIB - CONTEXT_MIB, CARD_MIB]);
}

#[test]
fn runs_that_burst_divide_the_card_by_their_priorities() {
    let (_alone, host) = (alone(), Host::new());
    let mut workers = ["--compute 10 --burst --priority 0", "--compute 20 --burst"].map(|flags| {
        load(Worker::new(run(&host, flags).arg(Worker::PROGRAM)).then(START), "flood")
    });
    assert_percents(&mut workers, &[80.0, 20.0]);
}

#[test]
fn a_run_inside_another_is_refused_as_it_would_lift_the_outer_cap() {
    let host = Host::new();
    let mut nested = run(&host, "--memory 1Gi");
    nested.arg(Path::new(Worker::PROGRAM).with_file_name("aliquot"));
    let output = nested.args(["run", "--compute=50", "echo", "ran"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("to the outer one"));
}

#[test]
fn it_ends_as_its_program_does_and_keeps_other_preloads() {
    let host = Host::new();
    let shell = |script: &str| {
        run(&host, "--memory 4Gi")
            .args(["sh", "-c", script])
            .env("LD_PRELOAD", "libm.so.6")
            .output()
            .unwrap()
    };
    assert_eq!(
        (shell("exit 42").status.code(), shell("kill -9 $$").status.signal()),
        (Some(42), Some(9))
    );

    let library = || {
        let output = shell("echo $LD_PRELOAD");
        assert_eq!(output.stderr, b"");
        let path = String::from_utf8(output.stdout)
            .unwrap()
            .trim()
            .strip_prefix("libm.so.6:")
            .unwrap()
            .to_owned();
        fs::metadata(path).unwrap().ino()
    };
    assert_eq!(library(), library(), "a library that may be in use is never written again");
}

#[test]
fn a_mistake_gets_its_remedy() {
    let host = Host::new();
    let cases = [
        ("--memory 4096", 2, "write it as in 4096Mi"),
        ("--memory 4GB", 2, "write it as in 4096Mi"),
        ("--compute 0", 2, "from 1 to 100"),
        ("--compute 25%", 2, "no % sign"),
        ("--priority -1", 2, "from 0, which is the highest"),
        ("", 1, "running no-such-program"),
    ];
    for (flags, status, remedy) in cases {
        let output = run(&host, flags).arg("no-such-program").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(status) && said.contains(remedy), "{flags}: {said}");
    }
}
