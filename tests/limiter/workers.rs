//! A simulated machine, its containers, and the processes in them.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};
use std::{fs, thread};

use aliquot_sim::{DriverLayout, Machine, Nodes};
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;
pub const OUT_OF_MEMORY: u64 = 2;

/// What the stand-in takes for one.
pub const CONTEXT_MIB: u64 = 300;
pub const CARD_MIB: u64 = 120_000;

pub const START: &str = "cuInit 0; cuDevicePrimaryCtxRetain &context 0; cuCtxSetCurrent $context; cuStreamCreate &stream 0";

/// The tests that measure a share need the processors, so they run apart from all others.
static MACHINE: RwLock<()> = RwLock::new(());

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Before the test's first `Host`.
pub fn alone() -> RwLockWriteGuard<'static, ()> {
    HAS_TURN.set(true);
    MACHINE.write().unwrap_or_else(PoisonError::into_inner)
}

#[track_caller]
pub fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub struct Host {
    _turn: Option<RwLockReadGuard<'static, ()>>,
    root: TempDir,
    pub ids: Vec<String>,
    pub limiter: PathBuf,
}

/// A container.
pub struct Tenant<'a> {
    host: &'a Host,
    /// That of its limits, unless it runs with no limiter.
    pub directory: Option<TempDir>,
}

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
}

#[derive(Debug)]
pub struct Answer {
    pub code: u64,
    pub rounds: u64,
    pub nanoseconds: u64,
    pub words: Vec<u64>,
}

impl Host {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Machine)) -> Self {
        // A test's later hosts go by the turn of its first.
        let _turn = (!HAS_TURN.replace(true))
            .then(|| MACHINE.read().unwrap_or_else(PoisonError::into_inner));
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::default().with_nvidia("NVIDIA H200", CARD_MIB, &[0, 1]);
        change(&mut machine);
        machine.write(root.path(), Nodes::Plain).unwrap();
        fs::create_dir(root.path().join("cards")).unwrap();
        let limiter = aliquot_limiter_carrier::install(root.path()).unwrap();
        Self { _turn, root, ids: machine.gpus.into_iter().map(|gpu| gpu.uuid).collect(), limiter }
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// The stand-in for `libcuda.so.1`.
    pub fn driver(&self) -> PathBuf {
        self.root().join(format!(".{}/libcuda.so.1", DriverLayout::Host.library_directory()))
    }

    pub fn native(&self) -> Tenant<'_> {
        Tenant { host: self, directory: None }
    }

    /// Each of `cards` is the rest of that card's line in the limits file.
    pub fn tenant(&self, cards: &[&str]) -> Tenant<'_> {
        let directory = tempfile::tempdir().unwrap();
        let lines: String =
            self.ids.iter().zip(cards).map(|(id, rest)| format!("id={id} {rest}\n")).collect();
        fs::write(directory.path().join("limits"), format!("aliquot-limits 1\n{lines}")).unwrap();
        symlink(self.root().join("cards"), directory.path().join("cards")).unwrap();
        Tenant { host: self, directory: Some(directory) }
    }

    pub fn capped(&self, mib: u64) -> Tenant<'_> {
        self.tenant(&[&format!("memoryMiB={mib} computeThousandths=0")])
    }

    /// In percent. With a ceiling of 100 it bursts.
    pub fn sharing(&self, share: u32, ceiling: u32) -> Tenant<'_> {
        self.tenant(&[&format!(
            "memoryMiB=4000 computeThousandths={share}0 ceilingThousandths={ceiling}0"
        )])
    }

    /// As a process with no limiter sees it.
    pub fn used_mib(&self, card: u32) -> u64 {
        self.native().spawn().nvml(card)[2]
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        HAS_TURN.set(HAS_TURN.get() && self._turn.is_none());
    }
}

impl Tenant<'_> {
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        aliquot_sim::attach(&mut command, self.host.root()).unwrap();
        if let Some(directory) = &self.directory {
            command
                .env("LD_PRELOAD", &self.host.limiter)
                .env("ALIQUOT_LIMITS", directory.path().join("limits"));
        }
        command
    }

    pub fn spawn(&self) -> Worker {
        Worker::new(&mut self.command(Worker::PROGRAM))
    }

    /// The code of each line, and what the process wrote to standard error.
    pub fn run(&self, lines: &[&str]) -> (Vec<u64>, String) {
        let output = self.command(Worker::PROGRAM).args(lines).output().unwrap();
        let code = |line: &str| line.split(' ').next().unwrap().parse().unwrap();
        let [answers, said] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        (answers.lines().map(code).collect(), said)
    }

    /// With a context on its first card, and a stream.
    pub fn start(&self) -> Worker {
        self.spawn().then(START)
    }
}

impl Worker {
    pub const PROGRAM: &str = env!("CARGO_BIN_EXE_cuda-worker");

    pub fn new(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(
            self.answers.read_line(&mut line).unwrap(),
            0,
            "the worker ended: {:?}",
            self.child.wait()
        );
        line.trim_end().to_owned()
    }

    pub fn receive(&mut self) -> Answer {
        let numbers: Vec<u64> = self.line().split(' ').map(|it| it.parse().unwrap()).collect();
        Answer {
            code: numbers[0],
            rounds: numbers[1],
            nanoseconds: numbers[2],
            words: numbers[3..].to_vec(),
        }
    }

    pub fn ask(&mut self, line: &str) -> Answer {
        self.send(line);
        self.receive()
    }

    #[track_caller]
    pub fn must(&mut self, line: &str) -> Answer {
        let answer = self.ask(line);
        assert_eq!(answer.code, 0, "{line}: {answer:?}");
        answer
    }

    #[track_caller]
    pub fn then(mut self, line: &str) -> Self {
        self.must(line);
        self
    }

    /// Repeats `line` until it is out of memory, and returns how often it was not.
    #[track_caller]
    pub fn fill(&mut self, line: &str) -> u64 {
        let answer = self.ask(&format!("loop 5000 {line}"));
        assert_eq!(answer.code, OUT_OF_MEMORY, "{line}: {answer:?}");
        answer.rounds
    }

    /// The MiB that it can still allocate.
    pub fn fill_up(&mut self) -> u64 {
        2 * self.fill(&format!("cuMemAlloc_v2 &p {}", 2 * MIB))
    }

    pub fn free_and_total(&mut self) -> [u64; 2] {
        let words = self.must("cuMemGetInfo_v2 &free &total").words;
        [words[0] / MIB, words[1] / MIB]
    }

    /// The total, free and used MiB.
    pub fn nvml(&mut self, card: u32) -> [u64; 3] {
        let line = format!(
            "nvmlInit_v2; nvmlDeviceGetHandleByIndex_v2 {card} &card; nvmlDeviceGetMemoryInfo_v2 $card [0,0,0,0,0]"
        );
        let words = self.must(&line).words;
        [1, 3, 4].map(|at| words[at] / MIB)
    }
}

impl Drop for Worker {
    /// As `kill -9` does.
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn launch(nanoseconds: u64, stream: &str) -> String {
    format!("cuLaunchKernel {nanoseconds} 1 1 1 1 1 1 0 {stream}")
}

/// Starts to keep the card busy in one of the ways that programs do.
pub fn load(mut worker: Worker, kind: &str) -> Worker {
    let (short, long) =
        (format!("200* {}", launch(20_000, "$stream")), launch(17_000_000, "$stream"));
    let round = match kind {
        "short" => format!("{short}; cuStreamSynchronize $stream"),
        "long" => format!("2* {long}; cuStreamSynchronize $stream"),
        "flood" => long,
        "grid" => {
            "cuLaunch 3000000; cuLaunchGrid 3000000 1 1; cuLaunchGridAsync 3000000 1 1 $stream"
                .to_owned()
        }
        "several" => {
            let stream = worker.must("cuStreamCreate &stream 0").words[0];
            format!("cuLaunchCooperativeKernelMultiDevice [5000000,0,0,0,0,{stream},0] 1 0")
        }
        "legacy" => format!("10* {}; cuStreamSynchronize 0", launch(400_000, "0")),
        "fleeting" => {
            worker.must("cuEventCreate &done 0");
            let work = launch(5_000_000, "$s");
            format!(
                "cuStreamCreate &s 0; {work}; cuEventRecord $done $s; cuStreamDestroy_v2 $s; cuEventSynchronize $done"
            )
        }
        "per-thread" => {
            "10* cuLaunchKernel_ptsz 400000 1 1 1 1 1 1 0 0; cuStreamSynchronize_ptsz 0".to_owned()
        }
        _ => {
            worker.must(&format!(
                "cuStreamBeginCapture_v2 $stream 0; {short}; cuStreamEndCapture $stream &graph"
            ));
            worker.must("cuGraphInstantiateWithFlags &runnable $graph 0");
            "cuGraphLaunch $runnable $stream; cuStreamSynchronize $stream".to_owned()
        }
    };
    worker.then(&format!("spawn loop {} {round}", u64::MAX))
}

/// The percent of the card's time that each gets over `window`, as the stand-in counts it.
pub fn percents(workers: &mut [Worker], window: Duration) -> Vec<f64> {
    let mut times =
        || workers.iter_mut().map(|it| it.must("simDeviceTime &time").words[0]).collect::<Vec<_>>();
    let (began, before) = (Instant::now(), times());
    thread::sleep(window);
    let (elapsed, after) = (began.elapsed().as_secs_f64(), times());
    before
        .iter()
        .zip(after)
        .map(|(before, after)| (after - before) as f64 / 1e7 / elapsed)
        .collect()
}
