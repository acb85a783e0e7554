"""Conformance and benchmark kit for a preloaded GPU limiter. Start it by `cargo xtask kit`.

This process is never preloaded: it is the observer, and reads the truth from NVML.
It needs GPU 0 to itself. Each Tenant stands for one container.
"""
import argparse
import bisect
import contextlib
import functools
import itertools
import json
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import pynvml

HERE = os.path.dirname(os.path.abspath(__file__))
CHUNK = 128  # MiB per allocation
SLACK = 32  # MiB over the cap that still counts as held
SECTIONS = ("memory", "processes", "reports", "overhead", "share", "mixed", "pairs", "ranks", "lending", "priority", "vllm")
workers, rows = [], []


class Failure(Exception):
    pass


class Worker:
    def __init__(self, program, env):
        python = args.jax_python if program == "jax" else sys.executable
        argv = ([python, f"{HERE}/frameworks.py", program] if program in ("torch", "jax", "vllm")
                else [f"{args.build}/{program}"])
        self.log = tempfile.TemporaryFile(dir=args.build)  # noqa: SIM115 - it lives as long as the worker
        self.process = subprocess.Popen(argv, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                        stderr=self.log, start_new_session=True)
        self.answers = queue.Queue()
        threading.Thread(target=self.read, daemon=True).start()
        workers.append(self)

    def read(self):
        for line in self.process.stdout:
            if line.startswith("@"):
                self.answers.put(json.loads(line[1:]))
        self.answers.put({"error": "worker ended"})

    def send(self, command):
        with contextlib.suppress(BrokenPipeError):
            print(command, file=self.process.stdin, flush=True)

    def receive(self, patience=0):
        try:
            answer = self.answers.get(timeout=patience + args.timeout + args.settle + args.seconds)
        except queue.Empty:
            answer = {"error": "no answer in time"}
        if "error" in answer:
            self.log.seek(0)
            sys.stderr.write(self.log.read()[-600:].decode(errors="replace"))
            raise Failure(answer["error"])
        return answer

    def ask(self, command):
        self.send(command)
        return self.receive()

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Tenant:
    def __init__(self, share=100, cap=None, native=False, flags=()):
        """A share of 0 names no compute. Only Aliquot takes `flags`, which are those of `aliquot run`."""
        self.env = dict(os.environ)
        if args.aliquot and not native:
            compute = [f"--compute={share}"] if share else []
            run = [args.aliquot, "run", f"--memory={cap or args.cap}Mi", *compute, *flags, "env", "-0"]
            variables = subprocess.check_output(run, env={**self.env, "TMPDIR": args.build}, text=True)
            self.env = dict(entry.split("=", 1) for entry in variables.split("\0") if entry)
        elif args.preload and not native:
            values = {"mib": cap or args.cap, "pct": share, "dir": tempfile.mkdtemp(dir=args.build), "node": args.build}
            self.env.update(entry.format(**values).split("=", 1) for entry in args.env)
            self.env["LD_PRELOAD"] = os.path.abspath(args.preload)

    def spawn(self, program="probe", **env):
        return Worker(program, {**self.env, **env})

    def start(self, program="probe", **env):
        worker = self.spawn(program, **env)
        worker.ask("init")
        return worker


def used_mib():
    return (pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used >> 20) - idle_mib


def stop_workers():
    while workers:
        workers.pop().kill()
    deadline = time.monotonic() + 10
    while used_mib() > SLACK and time.monotonic() < deadline:
        time.sleep(0.02)


def shown(row):
    mark = {True: "ok", False: "MISS", None: ""}[row.get("ok")]
    return f"{mark:<5}{row['name']:<38} {row['text']}"


def case(name, test, *test_args, **test_kwargs):
    """Runs one test, which returns (text for the table, data for the JSON file, with "ok" if it has a target)."""
    if args.match and not any(word in name for word in args.match):
        return
    try:
        text, data = test(*test_args, **test_kwargs)
    except Failure as failure:
        text, data = f"ERROR {failure}", {"error": str(failure), "ok": False}
    finally:
        stop_workers()
    rows.append({"name": name, "text": text, **data})
    print(shown(rows[-1]), flush=True)
    with open(args.report, "w") as out:
        missed = sum(row.get("ok") is False for row in rows)
        table = "\n".join([*(f"{key}: {value}" for key, value in setup.items()), "", *map(shown, rows)])
        out.write(f"Limiter kit: {missed} of {len(rows)} rows missed their target.\n\n```text\n{table}\n```\n")
    if args.json:
        with open(args.json, "w") as out:
            out.write(f'{{"setup": {json.dumps(setup)},\n"rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n")


def verdict(answer):
    seen = used_mib()
    word = "held" if seen <= args.cap + SLACK else "OVER" if is_limited else "no cap"
    return f"{word}: observer {seen} MiB, granted {answer['got_mib']}, code {answer['code']}", {**answer, "seen_mib": seen, "ok": word != "OVER"}


def fill(worker, path="malloc", chunk=CHUNK):
    return worker.ask(f"fill {path} {chunk} {2 * args.cap}")


def memory():
    def through(path, program="probe", chunk=CHUNK, **env):
        return verdict(fill(Tenant().start(program, **env), path, chunk))

    def managed():  # stays tiny on purpose: oversubscribed managed memory can hang a GPU
        worker = Tenant().start()
        worker.ask(f"fill malloc {CHUNK} {args.cap}")
        worker.ask("free 1")
        if pynvml.nvmlDeviceGetMemoryInfo(gpu).free >> 20 < 4096:
            raise Failure("too little free memory for the managed test")
        return verdict(worker.ask("fill managed 32 384"))

    for path in ("malloc", "pitch", "async", "pool", "vmm", "vmm_released", "graph_node", "graph_captured", "array",
                 "mipmap"):
        case(f"memory {path}", through, path)
    case("memory malloc 2.1 MiB pieces", through, "malloc", chunk=2.1)
    case("memory async per-thread stream", through, "async", "probe_ptsz")
    case("memory stack limit", through, "stack", chunk=1024)
    case("memory managed", managed)
    for conf in ("backend:native", "expandable_segments:True", "backend:cudaMallocAsync"):
        case(f"memory torch {conf.replace('backend:', '').replace(':True', '')}", through, "-", "torch",
             PYTORCH_CUDA_ALLOC_CONF=conf)


def processes():
    def together():
        tenant = Tenant()
        group = [tenant.spawn() for _ in range(4)]
        for command in ("init", f"fill malloc {CHUNK} {args.cap}"):
            for worker in group:
                worker.send(command)
            answers = [worker.receive() for worker in group]
        return verdict({"got_mib": sum(a["got_mib"] for a in answers), "code": max(a["code"] for a in answers)})

    def late_contexts():
        tenant = Tenant()
        answer = fill(tenant.start())
        for _ in range(3):
            with contextlib.suppress(Failure):
                tenant.start()
        return verdict(answer)

    def killed(survivor):
        tenant = Tenant()
        heir = tenant.start() if survivor else None
        holder = tenant.start()
        before = fill(holder)["got_mib"]
        holder.kill()
        after = fill(heir or tenant.start())["got_mib"]
        return f"{'reused' if after >= before else 'LOST'}: {before} MiB before, {after} after", {"ok": after >= before}

    def fork_exit():
        worker = Tenant().start()
        first = fill(worker)
        status = worker.ask("fork_exit")["status"]
        again = fill(worker)
        return verdict({"got_mib": first["got_mib"] + again["got_mib"], "code": again["code"], "child_status": status})

    def captures():
        failed = Tenant(share=50).start().ask("capture 100")["failed"]
        return f"{failed} of 100 failed", {"ok": failed == 0}

    case("processes four at once", together)
    case("processes 3 join a full cap", late_contexts)
    case("processes kill -9, new process", killed, False)
    case("processes kill -9, survivor", killed, True)
    case("processes fork after init", fork_exit)
    case("processes fork before init", lambda: verdict(Tenant().spawn("torch").ask(f"fork_fill {CHUNK} {args.cap}")))
    case("processes captures at 50 %", captures)


def reports():
    def cuda(program):
        worker = Tenant().start(program)
        worker.ask(f"fill malloc {CHUNK} 1024")
        info = {**worker.ask("info"), "seen_mib": used_mib()}
        return "total {total_mib}, free {free_mib}, property {property_mib}; observer used {seen_mib}".format(**info), info

    def smi():
        tenant = Tenant()
        tenant.start().ask(f"fill malloc {CHUNK} 1024")
        figures = subprocess.run(["nvidia-smi", "-i", "0", "--format=csv,noheader,nounits",
                                "--query-gpu=memory.total,memory.used,memory.free,memory.reserved"],
                               env=tenant.env, capture_output=True, text=True, timeout=args.timeout,
                               check=False).stdout.strip()
        return f"total, used, free, reserved = {figures}; observer used {used_mib()}", {}

    def jax():
        answer = {**Tenant().spawn("jax").ask("jax_start"), "seen_mib": used_mib()}
        return "{platform}: pool {pool_mib} MiB, observer {seen_mib}".format(**answer), answer

    case("reports cudaMemGetInfo", cuda, "probe")
    case("reports torch", cuda, "torch")
    case("reports nvidia-smi", smi)
    case("reports jax preallocation", jax)


def overhead():
    """Times as a ratio to native. 'again' is a second native group: it shows the noise."""
    modes = {"native": {"native": True}, "again": {"native": True}}
    if is_limited:
        modes.update({"share 100": {"share": 100}, "share 99": {"share": 99}})

    def summary(samples):
        ns = {mode: statistics.median(values) for mode, values in samples.items()}
        ratios = ", ".join(f"{mode} x{ns[mode] / ns['native']:.3f}" for mode in ns if mode != "native")
        return f"native {ns['native']:,.0f} ns; {ratios}", {"ns": ns}

    def alternate(program, command, copies, rounds):
        group = [(mode, Tenant(cap=16384, **how).spawn(program)) for _ in range(copies) for mode, how in modes.items()]
        for _, worker in group:
            worker.ask("init")
        samples = {mode: [] for mode in modes}
        for turn in range(rounds + 1):
            for mode, worker in group if turn % 2 else group[::-1]:
                value = worker.ask(command)["value"]
                if turn:
                    samples[mode].append(value)
        return summary(samples)

    def start_up():
        samples = {mode: [] for mode in modes}
        for _ in range(3):
            for mode, how in modes.items():
                tenant, start = Tenant(**how), time.monotonic()
                tenant.start()
                samples[mode].append((time.monotonic() - start) * 1e9)
                stop_workers()
        return summary(samples)

    case("overhead launch", alternate, "probe", "launch", 3, 6)
    case("overhead malloc+free 32 MiB", alternate, "probe", "malloc 32", 1, 5)
    case("overhead start to first kernel", start_up)
    case("overhead torch train step", alternate, "torch", "step train", 3, 6)
    case("overhead torch matmul x4", alternate, "torch", "step matmul", 1, 8)


def rate(curve, start, end):
    def done(t):
        i = min(max(bisect.bisect(curve, [t, 0]), 1), len(curve) - 1)
        (t0, n0), (t1, n1) = curve[i - 1], curve[i]
        return n0 + (n1 - n0) * (t - t0) / (t1 - t0)
    return (done(end) - done(start)) / (end - start)


def start_load(tenant, kind, **env):
    worker = tenant.start({"matmul": "torch", "train": "torch", "ptsz": "probe_ptsz"}.get(kind, "probe"), **env)
    if kind in ("matmul", "train"):
        worker.ask(f"load {kind} 0")
    return worker


@functools.cache
def native_rate(kind):
    curve = start_load(Tenant(native=True), kind).ask(f"load {kind} 3.5")["curve"]
    stop_workers()
    return rate(curve, 0.5, 3.5)


def run_loads(*loads, within=3, longest_stall_ms=None):
    """Runs (kind, tenant, target) loads side by side; gives each one's throughput as % of native running alone."""
    natives = [native_rate({"rank": "long", "trickle": "short"}.get(kind, kind)) for kind, *_ in loads]
    meeting = os.memfd_create("meeting")
    os.ftruncate(meeting, 4096)
    group = [start_load(tenant, kind, KIT_MEETING=f"/proc/{os.getpid()}/fd/{meeting}", KIT_RANK=str(rank))
             for rank, (kind, tenant, _) in enumerate(loads)]
    end = args.settle + args.seconds
    for worker, (kind, *_) in zip(group, loads):
        worker.send(f"load {kind} {end}")
    results = []
    for worker, native in zip(group, natives):
        curve = worker.receive()["curve"]
        moves = [b[0] for a, b in itertools.pairwise(curve) if b[1] > a[1] and b[0] > args.settle]
        moves = [args.settle, *moves, end]
        results.append({"pct": round(100 * rate(curve, args.settle, end) / native, 1), "native_per_s": round(native, 1),
                        "stall_ms": round(1000 * max(b - a for a, b in itertools.pairwise(moves))),
                        "by_second": [round(100 * rate(curve, t, t + 1) / native) for t in range(int(end))]})
    os.close(meeting)
    is_met = all(abs(r["pct"] - target) <= within and r["stall_ms"] <= (longest_stall_ms or r["stall_ms"])
                 for r, (*_, target) in zip(results, loads))
    text = " + ".join(f"{r['pct']} % for {target} (longest stall {r['stall_ms']} ms)" for r, (*_, target) in zip(results, loads))
    return text, {"loads": results, "ok": is_met if is_limited else None}


def capped(kind, pct):
    return kind, Tenant(pct), pct


def bursting(pct, *flags):
    return Tenant(pct, flags=("--burst", *flags))


def share():
    for kind in ("short", "long", "graph"):
        for pct in (10, 25, 50, 75):
            case(f"share {kind} {pct}", run_loads, capped(kind, pct))


def mixed():
    for kind in ("flood", "ptsz", "matmul", "train"):
        case(f"mixed {kind} 25", run_loads, capped(kind, 25))


def pairs():
    for a, b in (("short", "short"), ("long", "long"), ("graph", "graph"), ("long", "short")):
        case(f"pairs {a} 25 + {b} 75", run_loads, capped(a, 25), capped(b, 75))
    case("pairs one tenant, 2 processes, 50", run_loads, *[("short", Tenant(50), 25)] * 2)


def ranks():
    """Both are on the one card, so their shares cannot pass 50."""
    for pct in (25, 40):
        step_ms = 2000 / native_rate("long") * 100 / pct
        case(f"ranks {pct} + {pct}", run_loads, capped("rank", pct), capped("rank", pct), within=5,
             longest_stall_ms=step_ms + 250)


def lending():
    case("lending 30 beside a trickle", run_loads, ("long", bursting(30), 100), ("trickle", bursting(30), 0), within=5)
    case("lending 75 beside no compute", run_loads, ("long", bursting(75), 75), ("long", Tenant(0), 25))
    case("lending 20 beside 60", run_loads, ("long", bursting(20), 25), ("long", bursting(60), 75))


def priority():
    case("priority 10 above 30", run_loads, ("long", bursting(10, "--priority=0"), 70), ("long", bursting(30), 30))


def vllm():
    def start(cap):
        worker = Tenant(0, cap).spawn("vllm")
        worker.send("vllm_start")
        answer, seen = worker.receive(patience=300), used_mib()
        is_sized = cap / 2 <= seen <= cap + SLACK or not is_limited
        return f"{answer['version']} gave {answer['tokens']} tokens; observer {seen} MiB", {"ok": is_sized}

    for cap in (3072, 8192):
        case(f"vllm on {cap} MiB", start, cap)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="cargo xtask kit", description=__doc__)
    parser.add_argument("--build", required=True, help=argparse.SUPPRESS)
    limiter = parser.add_mutually_exclusive_group()
    limiter.add_argument("--aliquot", help="the binary whose limiter is under test; leave out for a native run")
    limiter.add_argument("--preload", help="another limiter's library, to compare with")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE",
                        help="set for preloaded processes; {mib} is the cap, {pct} the share, "
                             "{dir} a fresh folder per tenant, {node} a folder that all tenants share")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--match", nargs="+", help="run only the rows whose name contains one of these")
    parser.add_argument("--cap", type=int, default=4096, help="memory cap in MiB")
    parser.add_argument("--settle", type=float, default=3, help="seconds of load before a share is measured")
    parser.add_argument("--seconds", type=float, default=5, help="seconds over which a share is measured")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a worker")
    parser.add_argument("--jax-python", default=sys.executable, help="the Python that has JAX")
    parser.add_argument("--report", default="aliquot-kit-report.md", help="where to write the report")
    parser.add_argument("--json", help="also write the results here")
    args = parser.parse_args()
    is_limited = bool(args.aliquot or args.preload)

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    idle_mib = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used >> 20
    setup = {"gpu": pynvml.nvmlDeviceGetName(gpu), "driver": pynvml.nvmlSystemGetDriverVersion(),
             "limiter": subprocess.check_output([args.aliquot, "--version"], text=True).strip() if args.aliquot
             else os.path.basename(args.preload or "none"), "env": args.env,
             "kernel": os.uname().release, "cap_mib": args.cap, "settle_s": args.settle, "window_s": args.seconds}
    print(json.dumps(setup), flush=True)
    for section in args.only:
        globals()[section]()
    print(f"Paste {os.path.abspath(args.report)} into a bug report.")
    sys.exit(any(row.get("ok") is False for row in rows))
