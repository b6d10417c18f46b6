"""Fine-tunes distilgpt2 on a few sentences, with each step in a block. Needs `transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import npufuse

TEXT = "A lazy fuser queues small tensor operations, and runs many of them in one pass over memory. " * 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids[0, :256].view(2, -1)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @npufuse.fusion
    def train_step() -> float:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for step in range(arguments.steps):
        print(f"step {step}: loss {train_step():.4f}")
    print(train_step.report)


if __name__ == "__main__":
    main()
