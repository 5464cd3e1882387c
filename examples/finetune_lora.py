"""Fine-tune SmolLM2-135M with LoRA on plain text.

TEXT is a file, or a folder of *.txt files. The text is cut into rows of equal length, and the last
few are held out. It needs peft, and the `huggingface` and `train` extras.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers
from tqdm import trange

import fastformer as ff
from fastformer.recipes.text_files import InputError, read_lines


def read_text(path: Path) -> str:
    files = sorted(path.glob("*.txt")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no .txt file")
    return "\n".join(line for file in files for line in read_lines(file))


def train(model: torch.nn.Module, rows: torch.Tensor, steps: int, batch_size: int) -> None:
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-4, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    progress = trange(steps, unit="step")
    for _ in progress:
        ids = rows[torch.randint(len(rows), (batch_size,))]
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def mean_loss(model: torch.nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in rows.split(1)]
    return sum(losses) / len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--out", type=Path, help="a folder for the adapter")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--held-out", type=int, default=8, help="rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.held_out) < 1 or args.length < 2:
        parser.error("--steps, --batch-size and --held-out must be at least 1, and --length 2")
    try:
        text = read_text(args.text)
        if args.out is not None:
            args.out.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        parser.error(str(error))

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids, device=args.device)
    if len(ids) < (needed := (args.held_out + 1) * args.length):
        parser.error(f"{args.text} has {len(ids)} tokens, and these settings need {needed}")
    rows = ids.unfold(0, args.length, args.length)
    train_rows, held_out = rows[: -args.held_out], rows[-args.held_out :]

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = ff.accelerate(peft.get_peft_model(model, lora), skip_logits=True).to(args.device)

    before, start = mean_loss(model, held_out), time.perf_counter()
    with ff.trace() as calls:
        train(model, train_rows, args.steps, args.batch_size)
    seconds = time.perf_counter() - start
    if args.out is not None:
        model.save_pretrained(args.out)

    print(f"held-out loss {before:.3f} before, {mean_loss(model, held_out):.3f} after")
    print(f"{args.steps} steps in {seconds:.0f} s ({seconds / args.steps:.2f} s a step)")
    for (op, backend), count in sorted(Counter((c.op, c.backend) for c in calls).items()):
        print(f"{count} calls of {op} on {backend}")


if __name__ == "__main__":
    main()
