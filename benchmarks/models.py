"""Whole jobs on models from `transformers`, in float32. Each applies `wrap` to its model, and returns a step."""

import itertools
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from jobs import gradients, tokens, training
from timing import Step, Wrap

GPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _language_model(name: str, **changes: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **changes)


def thin_llama(layers: int) -> Any:
    """So narrow that the host's time is the step's time, as it is for most models on an NPU."""
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "vocab_size": 1000}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))


def distilgpt2_training(wrap: Wrap) -> Step:
    return training(_language_model(GPT2), wrap, partial(tokens, 2, 128))


def smollm2_training_on_new_lengths(wrap: Wrap) -> Step:
    lengths = itertools.count(64)
    return training(_language_model(SMOLLM2, num_hidden_layers=6), wrap, lambda: tokens(2, next(lengths)))


def smollm2_lora(wrap: Wrap) -> Step:
    add_adapters = runpy.run_path(str(Path(__file__).parents[1] / "examples/lora.py"))["add_adapters"]
    return training(add_adapters(_language_model(SMOLLM2, num_hidden_layers=6)), wrap, partial(tokens, 2, 128))


def minilm_classifier_training(wrap: Wrap) -> Step:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4)
    is_text = torch.arange(112) < torch.linspace(56, 112, 8)[:, None]
    ids, labels = torch.randint(999, 30_000, is_text.shape) * is_text, torch.arange(8) % 4
    return training(model, wrap, lambda: {"input_ids": ids, "attention_mask": is_text.long(), "labels": labels})


def mobilenet_training(wrap: Wrap) -> Step:
    model = transformers.AutoModelForImageClassification.from_config(transformers.MobileNetV2Config(num_labels=10))
    return training(model, wrap, lambda: {"pixel_values": torch.randn(6, 3, 144, 144), "labels": torch.arange(6)})


def preference_loss(wrap: Wrap) -> Step:
    """Direct preference optimisation of an output layer: the work is on the logits."""
    weight, states = (torch.randn(50_257, 96) / 50).requires_grad_(), torch.randn(2, 2, 80, 96)
    ids, is_answer = torch.randint(50_257, (2, 2, 80, 1)), (torch.arange(80) >= 16).long()

    @wrap
    def loss(weight: torch.Tensor) -> torch.Tensor:
        preferred, rejected = ((states @ weight.T).log_softmax(-1).gather(-1, ids)[..., 0] * is_answer).sum(-1)
        return -torch.nn.functional.logsigmoid(0.1 * (preferred - rejected)).mean()

    return lambda: torch.autograd.grad(loss(weight), weight)


def smollm2_generate(wrap: Wrap) -> Step:
    model = _language_model(SMOLLM2, num_hidden_layers=6)
    model.forward = wrap(model.forward)
    return partial(model.generate, torch.randint(1, 1000, (1, 8)), min_new_tokens=16, max_new_tokens=16)


def thin_llama_training(wrap: Wrap) -> Step:
    return training(thin_llama(4), wrap, partial(tokens, 2, 32))


def distilgpt2_training_in_bf16_autocast(wrap: Wrap) -> Step:
    return training(_language_model(GPT2), wrap, partial(tokens, 2, 128), autocast=True)


def thin_llama_forward_and_backward(wrap: Wrap) -> Step:
    return gradients(thin_llama(4), wrap, tokens(2, 32))


def distilgpt2_forward_and_backward(wrap: Wrap) -> Step:
    return gradients(_language_model(GPT2), wrap, tokens(2, 128))


MODELS = (
    distilgpt2_training,
    smollm2_training_on_new_lengths,
    smollm2_lora,
    minilm_classifier_training,
    mobilenet_training,
    preference_loss,
    smollm2_generate,
    thin_llama_training,
)
# Without bfloat16 instructions, PyTorch's matrix products would be all that this timed.
if torch.cpu._is_avx512_bf16_supported():
    MODELS += (distilgpt2_training_in_bf16_autocast,)
COMPILED = (thin_llama_forward_and_backward, distilgpt2_forward_and_backward)
WAITS = (thin_llama_forward_and_backward,)
