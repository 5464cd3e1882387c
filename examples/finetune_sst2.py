"""Fine-tune BERT-base on SST-2 with fastformer.

DATA_DIR holds GLUE's train.tsv and dev.tsv: a header, then a sentence, a tab and a label a line.
This shows `ff.accelerate` in your own loop; `fastformer finetune-bert` is the ready-made recipe.
It needs the `huggingface` and `train` extras.
"""

import argparse
import itertools
import math
import time
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader
from tqdm import tqdm

import fastformer as ff
import fastformer.huggingface  # registers attn_implementation="fastformer"
from fastformer.recipes.headers import Columns
from fastformer.recipes.tables import read_table
from fastformer.recipes.text_files import InputError


def read_rows(path: Path) -> list[tuple[str, int]]:
    rows = []
    for line, texts, label in read_table(path, Columns()):
        if len(texts) != 1 or label not in ("0", "1"):
            raise InputError(f"{path}, line {line}: expected one sentence and the label 0 or 1")
        rows.append((texts[0], int(label)))
    return rows


def load_batches(
    rows: list[tuple[str, int]], tokenizer: transformers.PreTrainedTokenizerBase, **options
) -> DataLoader:
    def collate(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        sentences, labels = zip(*rows, strict=True)
        batch = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    return DataLoader(rows, batch_size=32, collate_fn=collate, **options)


def train(model: torch.nn.Module, batches: DataLoader, steps: int) -> None:
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-5, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    epochs = itertools.chain.from_iterable(
        itertools.repeat(batches, math.ceil(steps / len(batches)))
    )
    model.train()
    progress = tqdm(itertools.islice(epochs, steps), total=steps, unit="step")
    for batch in progress:
        loss = model(**batch.to(model.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.inference_mode()
def accuracy(model: torch.nn.Module, batches: DataLoader) -> float:
    model.eval()
    right = 0
    for batch in batches:
        logits = model(**batch.to(model.device)).logits
        right += int((logits.argmax(-1) == batch["labels"]).sum())
    return right / len(batches.dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--steps", type=int, help="default: one epoch")
    parser.add_argument("--attention-only", action="store_true", help="swap nothing but attention")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for name in ("train.tsv", "dev.tsv"):
        if not (args.data / name).is_file():
            parser.error(f"{args.data} holds no {name}")
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        train_rows, dev_rows = read_rows(args.data / "train.tsv"), read_rows(args.data / "dev.tsv")
    except InputError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    load_model = transformers.AutoModelForSequenceClassification.from_pretrained
    if args.attention_only:
        model = load_model(args.model, attn_implementation="fastformer")
    else:
        model = ff.accelerate(load_model(args.model), skip_padding=True)
    model.to(args.device)

    order = torch.Generator().manual_seed(0)
    batches = load_batches(train_rows, tokenizer, shuffle=True, generator=order)
    steps = args.steps or len(batches)
    with ff.trace() as calls:
        start = time.perf_counter()
        train(model, batches, steps)
        seconds = time.perf_counter() - start
        score = accuracy(model, load_batches(dev_rows, tokenizer))

    print(f"dev accuracy {score:.2%}")
    print(f"{steps} steps in {seconds:.0f} s ({seconds / steps:.2f} s a step)")
    for (op, backend), count in sorted(Counter((c.op, c.backend) for c in calls).items()):
        print(f"{count} calls of {op} on {backend}")


if __name__ == "__main__":
    main()
