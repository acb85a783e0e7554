//! A program that has nothing to do with GPUs cannot tell that the limiter is there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use elf::ElfBytes;
use elf::endian::AnyEndian;
use xtask::shell::{Run, say};

use crate::workers::*;

/// `cargo test --workspace` builds it beside the tests.
pub fn example(name: &str) -> PathBuf {
    Path::new(Worker::PROGRAM).with_file_name(format!("examples/lib{name}.so"))
}

/// Those that a library defines, or else those that it needs, each with the file and version that
/// it is needed from.
pub fn symbols(library: &Path, are_defined: bool) -> BTreeMap<String, (String, String)> {
    let bytes = fs::read(library).unwrap();
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    let ((table, names), versions) = (
        elf.dynamic_symbol_table().unwrap().unwrap(),
        elf.symbol_version_table().unwrap().unwrap(),
    );
    let wanted =
        table.iter().enumerate().skip(1).filter(|(_, symbol)| symbol.is_undefined() != are_defined);
    let describe = |(at, symbol): (usize, elf::symbol::Symbol)| {
        let needed = versions
            .get_requirement(at)
            .unwrap()
            .map(|it| (it.file.to_owned(), it.name.to_owned()));
        (names.get(symbol.st_name as usize).unwrap().to_owned(), needed.unwrap_or_default())
    };
    wanted.map(describe).collect()
}

#[test]
fn it_needs_only_the_libc_of_glibc_2_17_and_exports_only_hooks() {
    let host = Host::new();
    // That one is weak.
    for (name, (file, version)) in
        symbols(&host.limiter, false).into_iter().filter(|it| it.0 != "dlvsym")
    {
        let minor: u32 = version
            .strip_prefix("GLIBC_2.")
            .expect(&name)
            .split('.')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert!(minor <= 17 && file == "libc.so.6", "{name} {file} {version}");
    }
    let mut exports = symbols(&host.limiter, true);
    exports.retain(|name, _| !name.starts_with("cu") && !name.starts_with("nvml"));
    assert_eq!(
        exports.into_keys().collect::<Vec<_>>(),
        ["__asan_default_options", "dlsym", "fopen", "fopen64", "ioctl"]
    );
    let loaded = Command::new("ldd").arg(&host.limiter).read().unwrap();
    assert!(
        !["cuda", "nvidia", "gcc", "libdl", "libpthread"].iter().any(|name| loaded.contains(name)),
        "{loaded}"
    );
}

#[test]
fn a_program_starts_on_the_real_glibc_2_17() {
    if !cfg!(target_arch = "x86_64") {
        return say("SKIPPED: glibc 2.17 is fetched for x86-64 only");
    }
    let prefix = xtask::tools::conda("glibc-2.17", &["sysroot_linux-64=2.17"]).unwrap();
    let (host, root) = (Host::new(), prefix.with_file_name("x86_64-conda-linux-gnu/sysroot"));
    let run = |program: &Path, arguments: &[&str]| {
        let (mut command, libraries) =
            (Command::new(root.join("lib64/ld-linux-x86-64.so.2")), root.join("lib64"));
        command.arg("--library-path").arg(libraries).arg(program).args(arguments);
        let output =
            command.env("LD_PRELOAD", &host.limiter).env("LD_BIND_NOW", "1").output().unwrap();
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap())
    };
    assert_eq!(run(&root.join("usr/bin/getconf"), &["GNU_LIBC_VERSION"]), ["glibc 2.17\n", ""]);
    // It has no libdl, and reads the file by `fopen`.
    assert!(
        run(&root.join("usr/bin/getent"), &["-s", "files", "passwd", "root"])[0]
            .starts_with("root:")
    );
}

#[test]
fn programs_with_a_sanitiser_start() {
    let host = Host::new();
    for sanitiser in ["address", "thread", "leak", "undefined"] {
        let (program, mut compile) = (host.root().join(sanitiser), Command::new("cc"));
        compile.args(["-xc", "-", &format!("-fsanitize={sanitiser}"), "-o"]).arg(&program);
        let source = "#include <stdio.h>\nint main(void) { return fclose(fopen(\"/dev/null\", \"r\")) + 7; }";
        compile.feed(source).unwrap().read().unwrap();
        // Older sanitisers cannot start under a newer kernel's random addresses.
        let words = ["setarch", "-R", program.to_str().unwrap()];
        assert_eq!(shown(&[&host.limiter], &words), "exit status: 7  ", "{sanitiser}");
    }
}

#[test]
#[ignore = "it fetches several gigabytes"]
fn with_no_gpu_pytorch_gets_as_far_as_without_it() {
    let python = xtask::tools::python("pytorch-1", &["torch", "numpy"]).unwrap();
    let script = "import torch\nprint(torch.version.cuda, torch.ones(9).sum(), torch.cuda.device_count())\ntorch.cuda.init()";
    let (host, words) = (Host::new(), [python.to_str().unwrap(), "-c", script]);
    let native = shown(&[], &words);
    assert!(native.contains("tensor(9.) 0") && native.contains("NVIDIA driver"), "{native}");
    assert_eq!(shown(&[&host.limiter], &words), native);

    // On the stand-in its runtime makes all its lookups, and stops at the driver's private tables.
    let [native, capped] = [host.native(), host.capped(1000)]
        .map(|it| it.command(&python).args(&words[1..]).output().unwrap());
    assert!(String::from_utf8_lossy(&native.stderr).contains("Error 801"), "{native:?}");
    assert_eq!(capped, native);
}

/// All that a command shows, with these libraries preloaded and no driver.
fn shown(preloads: &[&Path], words: &[&str]) -> String {
    let mut command = Command::new(words[0]);
    let output = command
        .args(&words[1..])
        .env("LD_PRELOAD", env::join_paths(preloads).unwrap())
        .output()
        .unwrap();
    format!(
        "{} {} {}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    )
}

#[test]
fn with_no_driver_a_shell_and_python_behave_as_without_it() {
    let python = "
import ctypes, os, sqlite3, subprocess, threading
print(subprocess.check_output(['echo', 'child']), threading.active_count(), len(os.listdir('/proc/self/fd')))
for name in ['strlen', 'cuMemAlloc_v2', 'cuGetProcAddress', 'nvmlDeviceGetMemoryInfo', 'nothing']:
    print(name, hasattr(ctypes.CDLL(None), name), hasattr(ctypes.CDLL('libm.so.6'), name))
";
    let host = Host::new();
    let commands: [(&[&str], &str); 2] = [
        (&["sh", "-c", "ls /proc/self/fd /proc/self/task | wc -l; exit 3"], "exit status: 3"),
        (&["python3", "-c", python], "cuMemAlloc_v2 False"),
    ];
    for (words, expected) in commands {
        let native = shown(&[], words);
        assert!(native.contains(expected), "{native}");
        assert_eq!(shown(&[&host.limiter], words), native);
    }
}

#[test]
fn other_libraries_hooks_work_in_either_order() {
    let host = Host::new();
    for (library, call, expected) in
        [("wraps_next", "toascii 200", 1072), ("hooks_dlsym", "seven", 7)]
    {
        let library = example(library);
        for preloads in
            [vec![&library], vec![&host.limiter, &library], vec![&library, &host.limiter]]
        {
            let mut command = Command::new(Worker::PROGRAM);
            let mut worker =
                Worker::new(command.env("LD_PRELOAD", env::join_paths(&preloads).unwrap()));
            assert_eq!(worker.ask(call).code, expected, "{preloads:?}");
        }
    }
}
