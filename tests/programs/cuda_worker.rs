//! Makes the driver calls that it reads, a line at a time, and answers each line with one.
//!
//!     [spawn] [loop N] [N*] SYMBOL ARGUMENT... [; [N*] SYMBOL ARGUMENT...]...
//!
//! An argument is a number, `&x` or `$x` for a variable's address or value, `'text`, or a pointer
//! to words, `[1,2]`. The answer is the first code that is not 0, the rounds completed, the
//! nanoseconds taken, and what the last call left in its variables and words.
//!
//! `route NAME` says how symbols are found, or `route $x` in which library.  `describe $x` names an address, and `fork` leaves the
//! conversation to a child until `exit`.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::stdin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, ensure};

const GLOBAL_AND_LAZY: c_int = 0x101;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> u64;
    fn dlsym(library: u64, name: *const c_char) -> u64;
    fn dladdr(address: u64, info: &mut [*const c_char; 4]) -> c_int;
    fn fork() -> c_int;
    fn wait(status: &mut c_int) -> c_int;
}

#[derive(Clone, Copy)]
enum Argument {
    Number(u64),
    Value(&'static AtomicU64),
    Words(&'static [AtomicU64]),
}

struct Step {
    times: u64,
    function: u64,
    arguments: Vec<Argument>,
}

impl Step {
    fn call(&self) -> u64 {
        let mut words = [0; 11];
        for (word, argument) in words.iter_mut().zip(&self.arguments) {
            *word = match argument {
                Argument::Number(number) => *number,
                Argument::Value(variable) => variable.load(Relaxed),
                Argument::Words(words) => words.as_ptr().expose_provenance() as u64,
            };
        }
        let [a, b, c, d, e, f, g, h, i, j, k] = words;
        type Function =
            unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64;
        // SAFETY: the test vouches for the call, and a C function ignores spare arguments.
        unsafe {
            std::mem::transmute::<u64, Function>(self.function)(a, b, c, d, e, f, g, h, i, j, k)
        }
    }
}

#[derive(Default)]
struct Worker {
    route: String,
    variables: HashMap<String, &'static AtomicU64>,
}

impl Worker {
    fn find(&self, symbol: &str) -> anyhow::Result<u64> {
        let library =
            if symbol.starts_with("nvml") { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
        let is_of_driver = ["cu", "nvml", "sim"].iter().any(|start| symbol.starts_with(start));
        // SAFETY: all are C strings.
        let by_dlsym = |name: &str| unsafe {
            let library = match self.route.strip_prefix('$').and_then(|it| self.variables.get(it)) {
                _ if !is_of_driver => 0,
                Some(chosen) => chosen.load(Relaxed),
                None => dlopen(library.as_ptr(), GLOBAL_AND_LAZY),
            };
            CString::new(name)
                .map(|name| dlsym(if self.route == "export" { 0 } else { library }, name.as_ptr()))
        };
        let Some(lookup) =
            Some(&*self.route).filter(|it| it.starts_with("cu") && symbol.starts_with("cu"))
        else {
            return Some(by_dlsym(symbol)?)
                .filter(|it| *it != 0)
                .with_context(|| format!("no {symbol}"));
        };
        let (name, found) = (text(symbol.split('_').next().unwrap_or(symbol))?, words([0]));
        let flags = if symbol.ends_with("_ptsz") { 2 } else { 0 };
        let arguments =
            vec![name, Argument::Words(found), Argument::Number(12000), Argument::Number(flags)];
        Step { times: 1, function: by_dlsym(lookup)?, arguments }.call();
        ensure!(found[0].load(Relaxed) != 0, "no {symbol}");
        Ok(found[0].load(Relaxed))
    }

    fn argument(&mut self, word: &str) -> anyhow::Result<Argument> {
        let (sign, rest) = word.split_at(1);
        let mut variable =
            || *self.variables.entry(rest.to_owned()).or_insert_with(|| &words([0])[0]);
        Ok(match sign {
            "&" => Argument::Words(std::slice::from_ref(variable())),
            "$" => Argument::Value(variable()),
            "'" => text(rest)?,
            "[" => Argument::Words(words(
                rest.trim_end_matches(']')
                    .split(',')
                    .map(str::parse)
                    .collect::<Result<Vec<_>, _>>()?,
            )),
            _ => Argument::Number(word.parse()?),
        })
    }

    fn step(&mut self, text: &str) -> anyhow::Result<Step> {
        let (times, call) = text.split_once("* ").unwrap_or(("1", text));
        let mut words = call.split(' ');
        let function = self.find(words.next().context("no call")?)?;
        Ok(Step {
            times: times.parse()?,
            function,
            arguments: words.map(|it| self.argument(it)).collect::<Result<_, _>>()?,
        })
    }

    fn answer(&mut self, line: &str) -> anyhow::Result<String> {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        let done = Ok("0 0 0".to_owned());
        match first {
            "route" => rest.clone_into(&mut self.route),
            "exit" => std::process::exit(0),
            "describe" => {
                return describe(
                    self.variables.get(&rest[1..]).context("no such variable")?.load(Relaxed),
                );
            }
            // For what returns a pointer, and not a code.
            "keep" => {
                let (name, call) = rest.split_once(' ').context("no call")?;
                let value = self.step(call)?.call();
                self.variables.insert(name.to_owned(), &words([value])[0]);
            }
            // SAFETY: the child has only this thread, and needs no lock of the others.
            "fork" => _ = unsafe { fork() != 0 && wait(&mut 0) != 0 },
            "spawn" => {
                let (rounds, steps) = self.program(rest)?;
                let enter = self.step("cuCtxSetCurrent $context")?;
                std::thread::spawn(move || enter.call() + run(rounds, &steps).len() as u64);
            }
            _ => return self.program(line).map(|(rounds, steps)| run(rounds, &steps)),
        }
        done
    }

    fn program(&mut self, text: &str) -> anyhow::Result<(u64, Vec<Step>)> {
        let (rounds, steps) =
            text.strip_prefix("loop ").and_then(|it| it.split_once(' ')).unwrap_or(("1", text));
        Ok((
            rounds.parse()?,
            steps.split("; ").map(|step| self.step(step)).collect::<Result<_, _>>()?,
        ))
    }
}

fn words(values: impl IntoIterator<Item = u64>) -> &'static [AtomicU64] {
    values.into_iter().map(AtomicU64::new).collect::<Vec<_>>().leak()
}

fn text(text: &str) -> anyhow::Result<Argument> {
    Ok(Argument::Number(CString::new(text)?.into_raw().expose_provenance() as u64))
}

fn run(rounds: u64, steps: &[Step]) -> String {
    let began = Instant::now();
    let failure =
        |step: &Step| (0..step.times).map(|_| step.call() & 0xffff_ffff).find(|code| *code != 0);
    let failed = (0..rounds).find_map(|round| Some((steps.iter().find_map(failure)?, round)));
    let ((code, rounds), time) = (failed.unwrap_or((0, rounds)), began.elapsed().as_nanos());
    let left =
        steps.last().into_iter().flat_map(|step| &step.arguments).flat_map(
            |argument| match argument {
                Argument::Words(words) => *words,
                _ => &[],
            },
        );
    format!(
        "{code} {rounds} {time}{}",
        left.map(|word| format!(" {}", word.load(Relaxed))).collect::<String>()
    )
}

/// The symbol and its file.
fn describe(address: u64) -> anyhow::Result<String> {
    let mut info = [std::ptr::null(); 4];
    // SAFETY: `info` is a `Dl_info`, and the loader keeps its strings.
    unsafe {
        if dladdr(address, &mut info) == 0 || info[2].is_null() {
            return Ok("(null) nowhere".to_owned());
        }
        Ok(format!("{} {}", CStr::from_ptr(info[2]).to_str()?, CStr::from_ptr(info[0]).to_str()?))
    }
}

/// Its arguments are lines too.
fn main() -> anyhow::Result<()> {
    let mut worker = Worker::default();
    for line in std::env::args().skip(1).map(Ok).chain(stdin().lines()) {
        println!("{}", worker.answer(&line?)?);
    }
    Ok(())
}
