"""The peak memory that a table adds to `finetune-bert`, on generated text.

python benchmarks/table_memory.py [--megabytes 240] [--words 12 240] [--suffix csv]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from fastformer.models import BertConfig, BertForPreTraining
from fastformer.models.bert.tokenizer import SPECIAL_TOKENS, WordPieces

WORDS = ["".join(word) for word in product(*["bdfgklmnprst", "aeiou"] * 2, "lmnrst")]
ROWS = {
    "csv": ("text,label\n", '"{}",{}\n'),
    "tsv": ("text\tlabel\n", "{}\t{}\n"),
    "jsonl": ("", '{{"text": "{}", "label": {}}}\n'),
}


def generate(path: Path, size: float, words: int) -> None:
    draw, (header, row) = random.Random(0), ROWS[path.suffix[1:]]
    with path.open("w", encoding="utf-8") as file:
        written = file.write(header)
        while written < size:
            text = " ".join(draw.choices(WORDS, k=words))
            written += file.write(row.format(text, draw.randrange(2)))


def peak_megabytes(folder: Path, table: Path) -> float:
    """Of one step of training, in a process of its own."""
    with tempfile.TemporaryDirectory() as out:
        options = f"--model {folder} --train {table} --out {out} --max-length 128 --max-steps 1"
        command = [sys.executable, "-m", "fastformer", "finetune-bert", *options.split()]
        process = subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024 / 1e6  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[24, 240])
    parser.add_argument("--words", type=int, nargs="+", default=[12, 240], help="in a row")
    parser.add_argument("--suffix", choices=ROWS, default="csv")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, table = Path(name, "model"), Path(name, f"table.{args.suffix}")
        tokenizer = WordPieces.of_vocabulary([*SPECIAL_TOKENS, *WORDS])
        config = BertConfig.preset("tiny", vocab_size=tokenizer.size)
        BertForPreTraining(config).save_pretrained(folder)
        tokenizer.save(folder, config.max_position_embeddings)
        for words in args.words:
            generate(table, 40 * 6 * words, words)  # a full batch
            floor = peak_megabytes(folder, table)
            for size in args.megabytes:
                generate(table, size * 1e6, words)
                added = round(peak_megabytes(folder, table) - floor)
                row = {"words": words, "table MB": size, "added MB": added, "to": round(floor)}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
