//! Builds the limiter for glibc 2.17, whatever the glibc of this machine.
//!
//! A preloaded library with one unmet symbol version stops every process. So it is linked against
//! an empty libc that has only the symbols below, as glibc 2.17 has them. It needs no other part of
//! glibc, as small images leave those out.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const LIBC: &str = "libc.so.6";

/// By their version on x86-64. On arm64 all are of 2.17.
const SYMBOLS: [(&str, &str); 4] = [
    (
        "2.2.5",
        "__cxa_atexit __errno_location abort bcmp calloc close dl_iterate_phdr fclose fcntl fmemopen fread \
         free getpid lseek madvise malloc memcmp memmove memset mmap mprotect nanosleep open posix_fallocate \
         pread pthread_mutex_lock pthread_mutex_unlock pwrite read realloc sigprocmask strdup strlen syscall write",
    ),
    ("2.14", "memcpy"),
    ("2.16", "getauxval"),
    ("2.17", "clock_gettime secure_getenv"),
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
    write_empty_libc(&linker, &out.join(LIBC), target.starts_with("x86_64"))?;
    run(limiter.arg(format!("-Clink-arg={}", out.join(LIBC).display())))?;
    let digest = hex::encode(&Sha256::digest(fs::read(out.join("liblimiter.so"))?)[..8]);
    println!("cargo::rustc-env=LIMITER_DIGEST={digest}");
    Ok(())
}

fn write_empty_libc(linker: &str, library: &Path, is_x86: bool) -> Outcome {
    let names = || SYMBOLS.iter().flat_map(|(_, names)| names.split(' '));
    let node = |version: &str, names: String| format!("GLIBC_{version} {{ {names}; }};\n");
    let versions: String = if is_x86 {
        SYMBOLS.iter().map(|(version, names)| node(version, names.replace(' ', "; "))).collect()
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
    link.args(["-shared", "-nostdlib", "-fno-builtin", "-w", &format!("-Wl,-soname,{LIBC}")]);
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
