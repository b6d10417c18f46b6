"""Whole steps of pretrained models. Each section expects a process of its own and, unless it says so, empty caches."""

import functools
import resource
from collections.abc import Callable, Iterator

import torch
from timing import Laps, PassThrough, Row, Step, check, seconds, within
from transformers import AutoModelForCausalLM

import npufuse

GPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


def _trainer(name: str, batch: int, autocast: bool = False, wrap: Callable = lambda function: function) -> Step:
    """A step on `batch` x 128 tokens, with dropout, clipping and AdamW."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    tokens = torch.randint(1, 40_000, (batch, 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    forward, update = wrap(model), wrap(optimizer.step)

    def step() -> torch.Tensor:
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _race(name: str, batch: int, autocast: bool = False) -> Laps:
    steps = {"eager": _trainer(name, batch, autocast), "npufuse": npufuse.fusion(_trainer(name, batch, autocast))}
    laps = Laps(steps, rounds=11)
    check(steps["npufuse"](), steps["eager"](), tolerance=1e-2 if autocast else 1e-3)
    return laps


def _first_steps(steps: dict[str, Step], rounds: int) -> tuple[dict[str, float], Laps]:
    """What each first step takes beyond that contender's later ones, less what eager's first step does."""
    _trainer(GPT2, 1)()  # Pays for torch's own lazy imports.
    first = {name: seconds(step) + seconds(step) for name, step in steps.items()}  # The second has optimizer state.
    laps = Laps(steps, rounds, warm_ups=0)
    extra = {name: first[name] - 2 * laps.median(name) for name in steps}
    return {name: extra[name] - extra["eager"] for name in steps}, laps


def distilgpt2() -> Iterator[Row]:
    fused = npufuse.fusion(_trainer(GPT2, 4))
    compiled = _trainer(GPT2, 4, wrap=functools.partial(torch.compile, dynamic=False))
    steps = {"eager": _trainer(GPT2, 4), "npufuse": fused, "torch.compile": compiled}
    extra, laps = _first_steps(steps, rounds=11)
    check(fused(), steps["eager"](), tolerance=1e-3)
    yield Row("distilgpt2 step, fp32", laps.speedup("npufuse", "eager"), "x eager", str(laps))
    yield Row("distilgpt2 step, fp32", laps.speedup("npufuse", "torch.compile"), "x torch.compile")
    detail = f"{extra['npufuse']:.1f} s for {fused.report.compiles} kernels, against {extra['torch.compile']:.0f} s"
    yield Row("wait at the start, empty cache", extra["npufuse"] / extra["torch.compile"], "x torch.compile's", detail)


def warm_start() -> Iterator[Row]:
    """What the first fused step takes beyond later ones. Runs after `distilgpt2`, on the cache that it left."""
    step = _trainer(GPT2, 4)
    for _ in range(2):  # A process's first touch of its memory varies by seconds, which would drown the figure.
        step()
    fused = npufuse.fusion(step)
    extra = seconds(fused) - Laps({"later": fused}, rounds=3, warm_ups=0).median("later")
    yield Row("wait at the start, warm disk cache", extra, "s", f"{fused.report.compiles} compiles")


def autocast() -> Iterator[Row]:
    laps = _race(GPT2, 4, autocast=True)
    yield Row("distilgpt2 step, bf16 autocast", laps.speedup("npufuse", "eager"), "x eager", str(laps))


def smollm2() -> Iterator[Row]:
    laps = _race(SMOLLM2, 2)
    yield Row("SmolLM2-135M step, fp32", laps.speedup("npufuse", "eager"), "x eager", str(laps))


def generate() -> Iterator[Row]:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).eval()
    prompt = torch.tensor([[504, 3575, 282, 4649, 314]])
    run = functools.partial(model.generate, prompt, max_new_tokens=16, min_new_tokens=16, pad_token_id=0)
    steps = {"eager": run, "pass-through": within(PassThrough, run), "npufuse": npufuse.fusion(run)}
    check(steps["npufuse"](), run())
    laps = Laps(steps, rounds=21, warm_ups=1)
    yield Row("SmolLM2 generate, 16 tokens", laps.speedup("npufuse", "eager"), "x eager", str(laps))
    fused_ops = f"{steps['npufuse'].report.ops_fused} ops fused"  # type: ignore[attr-defined]
    yield Row(
        "SmolLM2 generate, 16 tokens", laps.speedup("npufuse", "pass-through"), "x a pass-through mode", fused_ops
    )


def peak_memory(name: str, batch: int, fused: bool) -> Iterator[Row]:
    step = _trainer(name, batch)
    for _ in range(3):
        (npufuse.fusion(step) if fused else step)()
    yield Row(name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "MiB")
