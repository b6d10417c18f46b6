"""A Hugging Face `Trainer` fine-tune that knows nothing of npufuse. Needs `transformers` and `accelerate`.

    python examples/trainer.py                    # eager
    python -m npufuse run examples/trainer.py     # fused, with the same losses

To fuse it from inside instead, write `with npufuse.fusion(): trainer.train()`.
"""

import argparse
import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

TEXT = "A lazy fuser queues small tensor operations, and runs many of them in one pass over memory. " * 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()

    rows = AutoTokenizer.from_pretrained(arguments.model)(TEXT, return_tensors="pt").input_ids[0, :512].view(8, -1)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
        trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        trainer.train()
    print("losses:", *(f"{entry['loss']:.4f}" for entry in trainer.state.log_history if "loss" in entry))


if __name__ == "__main__":
    main()
