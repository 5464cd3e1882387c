"""Train one model twice under transformers' Trainer, stock and accelerated, and compare the runs.

A causal model (SmolLM2-135M by default) gets LoRA and learns SST-2's sentences. An encoder-decoder,
such as google-t5/t5-small, is trained in full to answer "positive" or "negative".
DATA_DIR holds GLUE's train.tsv. It needs the `huggingface` extra, accelerate and peft.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import fastformer as ff
from fastformer.recipes.headers import Columns
from fastformer.recipes.tables import read_table
from fastformer.recipes.text_files import InputError

ANSWERS = {"0": "negative", "1": "positive"}


def load_model(name: str, dropout: bool) -> torch.nn.Module:
    config = transformers.AutoConfig.from_pretrained(name)
    if not dropout:
        rates = [k for k, v in config.to_dict().items() if "drop" in k and isinstance(v, float)]
        config.update(dict.fromkeys(rates, 0.0))
    options = {"config": config, "dtype": torch.float32}
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    transformers.set_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return peft.get_peft_model(model, adapters)


def train(args: argparse.Namespace, rows: list[dict[str, str]], accelerated: bool) -> list[dict]:
    """The Trainer's log: an entry for each step, and then a summary."""
    model = load_model(args.model, args.dropout)
    if accelerated:
        ff.accelerate(model, skip_padding=True, skip_logits=True)  # the one line

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(rows: list[dict[str, str]]) -> dict[str, torch.Tensor]:
        options = {"padding": True, "return_token_type_ids": False, "return_tensors": "pt"}
        batch = targets = tokenizer([row["sentence"] for row in rows], **options)
        if model.config.is_encoder_decoder:
            targets = tokenizer([row["answer"] for row in rows], **options)
        return {**batch, "labels": targets.input_ids.where(targets.attention_mask == 1, -100)}

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=32,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, settings, collate, train_dataset=rows)
        trainer.train()
    return trainer.state.log_history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, metavar="DATA_DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dropout", action="store_true", help="keep it; the losses then differ")
    args = parser.parse_args()
    try:
        table = list(read_table(args.data_dir / "train.tsv", Columns()))
    except (InputError, OSError) as error:
        parser.error(str(error))
    if unknown := [line for line, _, label in table if label not in ANSWERS]:
        parser.error(f"train.tsv, line {unknown[0]}: expected the label 0 or 1")
    rows = [{"sentence": texts[0].strip(), "answer": ANSWERS[label]} for _, texts, label in table]

    (*ours, our_summary), (*stock, summary) = (train(args, rows, flag) for flag in (True, False))
    gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(ours, stock, strict=True)]
    seconds, our_seconds = summary["train_runtime"], our_summary["train_runtime"]
    print(f"last loss: stock {stock[-1]['loss']:.4f}, accelerated {ours[-1]['loss']:.4f}")
    print(f"largest difference in {len(ours)} losses: {max(gaps):.1e} (first: {gaps[0]:.1e})")
    print(f"stock {seconds:.1f} s, accelerated {our_seconds:.1f} s: {seconds / our_seconds:.2f}×")


if __name__ == "__main__":
    main()
