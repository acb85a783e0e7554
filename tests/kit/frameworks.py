"""PyTorch, JAX and vLLM worker for kit.py. It speaks the same line protocol as probe.cu."""
import itertools
import json
import os
import statistics
import sys
import tempfile
import time

MIB = 1 << 20
held = []
steps = {}


def init():
    torch.zeros(1, device="cuda").item()
    return {"pid": os.getpid()}


def info():
    free, total = torch.cuda.mem_get_info()
    return {"free_mib": free // MIB, "total_mib": total // MIB,
            "property_mib": torch.cuda.get_device_properties(0).total_memory // MIB}


def fill(_path, chunk, most):
    got, chunk, code = 0, int(chunk), 0
    try:
        while got + chunk <= int(most):
            held.append(torch.ones(chunk * MIB, dtype=torch.uint8, device="cuda"))
            got += chunk
        torch.cuda.synchronize()
    except RuntimeError as error:
        code = 2 if isinstance(error, torch.OutOfMemoryError) else str(error).splitlines()[0][:80]
    return {"got_mib": got, "code": code}


def fork_fill(chunk, most):
    """Forks before CUDA starts, as a pre-fork server does; parent and child then both fill."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        init()
        os.write(writer, json.dumps(fill("", chunk, int(most))).encode())
        time.sleep(60)
        os._exit(0)
    os.close(writer)
    init()
    mine = fill("", chunk, most)
    return {"got_mib": mine["got_mib"] + json.loads(os.read(reader, 999))["got_mib"], "code": mine["code"]}


def make_step(kind):
    if kind == "matmul":
        a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        out = torch.empty_like(a)
        return lambda: [torch.mm(a, b, out=out) for _ in range(4)]
    layers = [m for _ in range(12) for m in (torch.nn.Linear(256, 256), torch.nn.LayerNorm(256), torch.nn.GELU())]
    net = torch.nn.Sequential(*layers).cuda()
    optimiser = torch.optim.Adam(net.parameters())
    x = torch.randn(64, 256, device="cuda")

    def train():
        optimiser.zero_grad()
        net(x).square().mean().backward()
        optimiser.step()
    return train


def load(kind, seconds):
    if kind not in steps:
        steps[kind] = make_step(kind)
        for _ in range(3):
            steps[kind]()
        torch.cuda.synchronize()
    curve, start = [[0, 0]], time.monotonic()
    while curve[-1][0] < float(seconds):
        steps[kind]()
        torch.cuda.synchronize()
        curve.append([time.monotonic() - start, len(curve)])
    return {"curve": curve}


def step(kind):
    curve = load(kind, 0.12)["curve"]
    return {"value": statistics.median(b[0] - a[0] for a, b in itertools.pairwise(curve)) * 1e9}


def jax_start():
    import jax
    (jax.numpy.ones((512, 512)) @ jax.numpy.ones((512, 512))).block_until_ready()
    device = jax.devices()[0]
    return {"platform": device.platform, "pool_mib": device.memory_stats()["bytes_limit"] // MIB}


def vllm_start():
    """With its default settings, on a small model of random weights, so that nothing is downloaded."""
    import vllm
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 512, "intermediate_size": 1024,
              "num_attention_heads": 8, "num_hidden_layers": 4, "vocab_size": 8192, "max_position_embeddings": 1024,
              "torch_dtype": "float16"}
    with tempfile.TemporaryDirectory() as model:
        with open(f"{model}/config.json", "w") as file:
            json.dump(config, file)
        held.append(vllm.LLM(model, load_format="dummy", skip_tokenizer_init=True))
    sampling = vllm.SamplingParams(max_tokens=16, ignore_eos=True, detokenize=False)
    answer = held[-1].generate({"prompt_token_ids": [1, 2, 3]}, sampling)
    return {"version": vllm.__version__, "tokens": len(answer[0].outputs[0].token_ids)}


if __name__ == "__main__":
    if sys.argv[1] == "torch":
        import torch
    commands = {f.__name__: f for f in (init, info, fill, fork_fill, load, step, jax_start, vllm_start)}
    for line in sys.stdin:
        name, *args = line.split()
        try:
            answer = commands[name](*args)
        except Exception as error:  # noqa: BLE001 - it becomes the row of the table
            answer = {"error": repr(error)[:200]}
        print("\n@" + json.dumps(answer), flush=True)
