"""Generates text in a block. Each token's ops are tiny, so npufuse steps aside and says so. Needs `transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import npufuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="A compiler fuses operations because")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    with npufuse.fusion() as report:
        tokens = model.generate(**prompt, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens)
    print(f"{tokenizer.decode(tokens[0])}\n\n{report}")


if __name__ == "__main__":
    main()
