"""Forward and backward passes whose memory is mostly what autograd saves, and how each contender does on them."""

import ctypes
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers as hf
from jobs import gradients, images, tokens
from timing import Laps, Row, Step, Wrap, check, seeded, unchanged

import npufuse
from npufuse.peak_memory import peak_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Options of glibc's `mallopt`.


def _llama(layers: int, vocabulary: int) -> Any:
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, **sizes))


def llama(wrap: Wrap) -> Step:
    return gradients(_llama(6, 1024), wrap, tokens(8, 192))


def llama_with_a_large_vocabulary(wrap: Wrap) -> Step:
    return gradients(_llama(2, 32_000), wrap, tokens(4, 160))


def gpt2(wrap: Wrap) -> Step:
    config = hf.GPT2Config(vocab_size=1024, n_embd=192, n_layer=4, n_head=3, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    return gradients(hf.GPT2LMHeadModel(config), wrap, tokens(8, 192))


def vit(wrap: Wrap) -> Step:
    config = hf.ViTConfig(hidden_size=192, intermediate_size=768, num_hidden_layers=4, num_attention_heads=3)
    return gradients(hf.ViTForImageClassification(config), wrap, images(8, 224))


JOBS = (llama, llama_with_a_large_vocabulary, gpt2, vit)


def _checkpointed(model: Any) -> Any:
    model.activation_checkpointing_enable()
    return model


def _peak(step: Step, calls: int) -> int:
    def run() -> None:
        for _ in range(calls):
            step()

    return peak_bytes(run) or 1


def measure(job: Callable[[Wrap], Step], rounds: int | None, peers: Collection[str]) -> Row:
    """The block's peak is over its first five calls, so it covers both building kernels and stepping aside."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 64 << 10)  # A freed tensor then leaves the process at once.
    wraps = {"Eager": unchanged, "Block": unchanged, "Checkpointing": _checkpointed}
    wraps |= {"Inductor": torch.compile} if "Inductor" in peers else {}
    steps = {name: seeded(job, wrap) for name, wrap in wraps.items()}
    steps["Block"] = npufuse.fusion(steps["Block"])
    expected = steps["Eager"]()
    for name in list(steps)[2:]:  # What they import and compile is no part of their peak.
        check(steps[name](), expected, tolerance=1e-3)
    peaks = {name: _peak(step, 5 if name == "Block" else 1) for name, step in steps.items()}
    check(steps["Block"](), expected, tolerance=1e-3)

    for option, value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):  # Where glibc's own settle.
        mallopt(option, value)
    laps, others = Laps(steps, rounds, warm_ups=1), list(steps)[1:]
    row: Row = {"Eager, MiB": f"{peaks['Eager'] >> 20:,}"}
    row |= {f"{name}, peak": peaks[name] / peaks["Eager"] for name in others}
    row["Eager, ms"] = f"{laps.median('Eager') * 1e3:,.1f}"
    return row | {f"{name}, x eager": laps.speedup(name, "Eager") for name in others}
