"""Whole jobs on models from `transformers`, in float32. Each applies `wrap` to its model, and returns a step."""

import itertools
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import Step, Wrap

GPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _language_model(name: str, **changes: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **changes)


def _tokens(rows: int, length: int) -> dict[str, Any]:
    tokens = torch.randint(1, 1000, (rows, length))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def _training(model: Any, wrap: Wrap, batch: Callable[[], dict[str, Any]], autocast: bool = False) -> Step:
    """Forward, backward, gradient clipping and AdamW."""
    trained = [each for each in model.parameters() if each.requires_grad]
    forward, optimizer = wrap(model.train()), torch.optim.AdamW(trained, lr=1e-5)

    def step() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = forward(**batch()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().to(torch.bfloat16 if autocast else loss.dtype)  # Checked as closely as it was computed.

    return step


def _forward_and_backward(model: Any, wrap: Wrap, batch: dict[str, Any]) -> Step:
    forward, weights = wrap(model.train()), list(model.parameters())
    return lambda: torch.autograd.grad(forward(**batch).loss, weights)[0]


def thin_llama(layers: int) -> Any:
    """So narrow that the host's time is the step's time, as it is for most models on an NPU."""
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "vocab_size": 1000}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))


def distilgpt2_training(wrap: Wrap) -> Step:
    return _training(_language_model(GPT2), wrap, partial(_tokens, 2, 128))


def smollm2_training_on_new_lengths(wrap: Wrap) -> Step:
    lengths = itertools.count(64)
    return _training(_language_model(SMOLLM2, num_hidden_layers=6), wrap, lambda: _tokens(2, next(lengths)))


def smollm2_lora(wrap: Wrap) -> Step:
    add_adapters = runpy.run_path(str(Path(__file__).parents[1] / "examples/lora.py"))["add_adapters"]
    return _training(add_adapters(_language_model(SMOLLM2, num_hidden_layers=6)), wrap, partial(_tokens, 2, 128))


def minilm_classifier_training(wrap: Wrap) -> Step:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4)
    is_text = torch.arange(112) < torch.linspace(56, 112, 8)[:, None]
    tokens, labels = torch.randint(999, 30_000, is_text.shape) * is_text, torch.arange(8) % 4
    return _training(model, wrap, lambda: {"input_ids": tokens, "attention_mask": is_text.long(), "labels": labels})


def mobilenet_training(wrap: Wrap) -> Step:
    model = transformers.AutoModelForImageClassification.from_config(transformers.MobileNetV2Config(num_labels=10))
    return _training(model, wrap, lambda: {"pixel_values": torch.randn(6, 3, 144, 144), "labels": torch.arange(6)})


def preference_loss(wrap: Wrap) -> Step:
    """Direct preference optimisation of an output layer: the work is on the logits."""
    weight, states = (torch.randn(50_257, 96) / 50).requires_grad_(), torch.randn(2, 2, 80, 96)
    tokens, is_answer = torch.randint(50_257, (2, 2, 80, 1)), (torch.arange(80) >= 16).long()

    @wrap
    def loss(weight: torch.Tensor) -> torch.Tensor:
        preferred, rejected = ((states @ weight.T).log_softmax(-1).gather(-1, tokens)[..., 0] * is_answer).sum(-1)
        return -torch.nn.functional.logsigmoid(0.1 * (preferred - rejected)).mean()

    return lambda: torch.autograd.grad(loss(weight), weight)


def smollm2_generate(wrap: Wrap) -> Step:
    model = _language_model(SMOLLM2, num_hidden_layers=6)
    model.forward = wrap(model.forward)
    return partial(model.generate, torch.randint(1, 1000, (1, 8)), min_new_tokens=16, max_new_tokens=16)


def thin_llama_training(wrap: Wrap) -> Step:
    return _training(thin_llama(4), wrap, partial(_tokens, 2, 32))


def distilgpt2_training_in_bf16_autocast(wrap: Wrap) -> Step:
    return _training(_language_model(GPT2), wrap, partial(_tokens, 2, 128), autocast=True)


def thin_llama_forward_and_backward(wrap: Wrap) -> Step:
    return _forward_and_backward(thin_llama(4), wrap, _tokens(2, 32))


def distilgpt2_forward_and_backward(wrap: Wrap) -> Step:
    return _forward_and_backward(_language_model(GPT2), wrap, _tokens(2, 128))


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
