//! Builds the limiter for glibc 2.17, whatever the glibc of this machine.
//!
//! A preloaded library with one unmet symbol version stops every process. So it is linked against
//! empty libraries that have only the symbols below, where and as glibc 2.17 has them.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

/// Each library, and its symbols by their version on x86-64. On arm64 all are of 2.17.
const GLIBC: [(&str, &[(&str, &str)]); 3] = [
    ("libdl.so.2", &[("2.2.5", "dlerror dlopen dlvsym")]),
    (
        "libpthread.so.0",
        &[(
            "2.2.5",
            "pthread_create pthread_detach pthread_getspecific pthread_key_create pthread_mutex_lock \
             pthread_mutex_unlock pthread_setspecific pthread_sigmask sem_init sem_post sem_wait",
        )],
    ),
    (
        "libc.so.6",
        &[
            (
                "2.2.5",
                "__cxa_atexit __errno_location abort bcmp calloc close fcntl free getpid lseek malloc \
                 memcmp memmove memset mmap nanosleep open posix_fallocate read realloc strdup strlen write",
            ),
            ("2.3.2", "__register_atfork"),
            ("2.14", "memcpy"),
            ("2.16", "getauxval"),
            ("2.17", "clock_gettime secure_getenv"),
        ],
    ),
];

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    println!("cargo::rerun-if-changed=../src\ncargo::rerun-if-changed=../../usage/src");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let (compiler, linker) = (env::var("RUSTC")?, env::var("RUSTC_LINKER").unwrap_or("cc".into()));
    // It needs no other crate, so rustc alone will do, also under `cargo install`.
    let rustc = |source: &str, name: &str| {
        let mut rustc = Command::new(&compiler);
        rustc.args([source, "--crate-name", name, "--edition=2024", "--target", &target]);
        rustc.args(["-O", "-Cpanic=abort", "-Ccodegen-units=1", "--out-dir"]).arg(&out);
        rustc
    };
    run(rustc("../../usage/src/lib.rs", "aliquot_usage").arg("--crate-type=rlib"))?;

    let mut limiter = rustc("../src/lib.rs", "limiter");
    limiter.args(["--crate-type=cdylib", "--cfg=preloaded", "-Clto", "-Cstrip=symbols"]);
    limiter.args(["--extern=aliquot_usage", "-L"]).arg(&out);
    limiter.args(env::var("RUSTC_LINKER").map(|it| format!("-Clinker={it}")));
    // Symbolic, so that a hook's address is ours even if the program has a function of that name.
    limiter.args(["-Clink-arg=-nostartfiles", "-Clink-arg=-Wl,-Bsymbolic,-z,defs"]);
    for (name, symbols) in GLIBC {
        let library = out.join(name);
        write_empty_library(&linker, &library, name, symbols, target.starts_with("x86_64"))?;
        limiter.arg(format!("-Clink-arg={}", library.display()));
    }
    run(&mut limiter)?;
    let digest = hex::encode(&Sha256::digest(fs::read(out.join("liblimiter.so"))?)[..8]);
    println!("cargo::rustc-env=LIMITER_DIGEST={digest}");
    Ok(())
}

fn write_empty_library(
    linker: &str,
    library: &Path,
    name: &str,
    symbols: &[(&str, &str)],
    is_x86: bool,
) -> Outcome {
    let names = || symbols.iter().flat_map(|(_, names)| names.split(' '));
    let node = |version: &str, names: String| format!("GLIBC_{version} {{ {names}; }};\n");
    let versions: String = if is_x86 {
        symbols.iter().map(|(version, names)| node(version, names.replace(' ', "; "))).collect()
    } else {
        node("2.17", names().collect::<Vec<_>>().join("; "))
    };
    let (source, script) = (library.with_added_extension("c"), library.with_added_extension("map"));
    fs::write(
        &source,
        names().map(|name| format!("void {name}(void) {{}}\n")).collect::<String>(),
    )?;
    fs::write(&script, versions)?;
    let mut link = Command::new(linker);
    link.args(["-shared", "-nostdlib", "-fno-builtin", "-w", &format!("-Wl,-soname,{name}")]);
    run(link
        .args(["-Xlinker", "--version-script", "-Xlinker"])
        .arg(script)
        .arg(source)
        .arg("-o")
        .arg(library))
}

fn run(command: &mut Command) -> Outcome {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}
