"""Translates a sentence, and draws where each head of the decoder looked in it.

python examples/attention_heat_maps.py RUN "A dog runs through the snow." attention.png
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer

import fastformer as ff


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the --out of fastformer train-translation")
    parser.add_argument("sentence")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--layer", type=int, default=-1, help="from 0 (default: the last)")
    args = parser.parse_args()

    model = ff.models.Transformer.from_pretrained(args.model)
    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    source = torch.tensor([[*tokenizer.encode(args.sentence).ids, model.config.eos_token_id]])
    target = model.generate(source, num_beams=5)[:, 1:]
    heads = model(source, labels=target, output_attentions=True).cross_attentions[args.layer][0]
    print(tokenizer.decode(target[0].tolist()).strip())

    columns, rows = (
        [tokenizer.decode([token], skip_special_tokens=False) for token in ids[0].tolist()]
        for ids in (source, target)
    )
    size = 2 + 0.25 * len(columns) * len(heads), 2 + 0.25 * len(rows)
    figure = Figure(figsize=size, layout="compressed")
    panels = figure.subplots(1, len(heads), sharey=True, squeeze=False)[0]
    for head, (panel, weights) in enumerate(zip(panels, heads, strict=True)):
        image = panel.imshow(weights.numpy(), vmin=0, vmax=1, cmap="Blues")
        panel.set_title(f"head {head}")
        panel.set_xticks(range(len(columns)), columns, rotation=90)
        panel.set_yticks(range(len(rows)), rows)
    figure.colorbar(image, ax=panels, label="attention weight")
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
