"""The steps that whole jobs share. Each applies `wrap` to its model."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from timing import Step, Wrap

Batch = Callable[[], dict[str, Any]]  # Gives the model's keyword arguments.

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def tokens(rows: int, length: int) -> dict[str, Any]:
    ids = torch.randint(1, 1000, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def images(count: int, side: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.arange(count) % 2}


def _loss(output: Any) -> torch.Tensor:
    """A denoiser gives a sample and no loss of its own."""
    return output.sample.float().square().mean() if hasattr(output, "sample") else output.loss


def training(model: Any, wrap: Wrap, batch: Batch, autocast: bool = False) -> Step:
    """Forward, backward, gradient clipping and AdamW."""
    trained = [each for each in model.parameters() if each.requires_grad]
    forward, optimizer = wrap(model.train()), torch.optim.AdamW(trained, lr=1e-5)

    def step() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = _loss(forward(**batch()))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().to(torch.bfloat16 if autocast else loss.dtype)  # Checked as closely as it was computed.

    return step


def inference(model: Any, wrap: Wrap, inputs: dict[str, Any], autocast: bool = False) -> Step:
    forward = wrap(model.eval())

    def step() -> torch.Tensor:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = forward(**inputs)[0]
        return output.bfloat16() if autocast else output

    return step


def gradients(model: Any, wrap: Wrap, batch: dict[str, Any]) -> Step:
    """Forward and backward."""
    forward, weights = wrap(model.train()), list(model.parameters())
    return lambda: torch.autograd.grad(forward(**batch).loss, weights)[0]
