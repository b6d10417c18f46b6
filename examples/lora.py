"""A LoRA fine-tune that knows nothing of npufuse. Needs `transformers`.

    python -m npufuse run examples/lora.py

The report at the end says where the time went.
"""

import argparse

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "A lazy fuser queues small tensor operations, and runs many of them in one pass over memory. " * 40


class Adapted(nn.Module):
    """A frozen linear layer, and a low-rank correction that trains."""

    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.05)
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + 2 * self.up(self.down(self.dropout(x)))


def add_adapters(model: nn.Module) -> nn.Module:
    model.requires_grad_(False)
    for attention in [each for each in model.modules() if hasattr(each, "q_proj")]:
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama on the hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids[0, :256].view(2, -1)
    model = add_adapters(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    if not trained:
        parser.error(f"{arguments.model} has no q_proj layers to adapt")
    optimizer = torch.optim.AdamW(trained, lr=1e-3)
    for step in range(arguments.steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
