"""What can be learnt of the P100's fp16 product without a card. Needs transformers.

    python benchmarks/half2_product.py instructions
    python benchmarks/half2_product.py errors --text sentences.txt
    python benchmarks/half2_product.py training --text sentences.txt

`instructions` needs NVRTC and nvdisasm. The other two run a bit-exact model of the
kernel, on a file with a sentence on each line.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import count_instructions
import half2_rounding
import torch
from torch import Tensor

import fastformer as ff
from fastformer.backends import choice, recording
from fastformer.backends.cuda import matmul, nvrtc
from fastformer.backends.cuda.variant import Variant

_MEANS = (0, 1, 5)  # of both operands, in standard deviations
_DEPTHS = (64, 128, 512, 768, 2048, 3072, 8192)
_MASKED_SHARE, _IGNORED = 0.15, -100
_SENTENCES = 40  # in a batch


def main_loops(variant: Variant) -> dict[int, Counter[str]]:
    """The instructions of each, by its chain: a term takes 32 HFMA2."""
    cubin = nvrtc.build(variant, matmul.ARCHITECTURE).cubin
    listing = count_instructions.parse(count_instructions.disassemble(cubin))
    loops = [Counter(listing.opcodes[to : at + 1]) for at, to in listing.branches.items()]
    return {loop["HFMA2"] // 32: loop for loop in loops if loop["HFMA2"]}


def instructions(_: argparse.Namespace) -> None:
    print("| Layout | Registers | Spill bytes | Warps an SM | Chains of 64 | 32 | 16 |")
    print("|---" * 7 + "|")
    for layout in ("nt", "nn", "tn", "tt"):
        variant = matmul.variant(layout)
        binary, loops = nvrtc.build(variant, matmul.ARCHITECTURE), main_loops(variant)
        warps = count_instructions.resident_warps(variant, matmul.ARCHITECTURE)
        shares = (f"{loops[chain]['HFMA2'] / loops[chain].total():.1%}" for chain in matmul.CHAINS)
        _row(layout, binary.registers, binary.spill_bytes, warps, *shares)


def share_of_bound(a: Tensor, b: Tensor, factor: int = 2, is_wide: bool = False) -> float:
    """The largest error over what the accuracy rule allows. `factor` is 3 for a gradient."""
    a, b = a.half(), b.half()
    out = torch.empty(len(a), b.shape[1], dtype=torch.float32 if is_wide else torch.float16)
    half2_rounding.multiply(a, b, out)
    exact = a.double() @ b.double()
    rounding, largest = (exact.half() - exact).abs().max(), exact.abs().max()
    # Without the rule's floor of 1 under `largest`, which would excuse any small gradient.
    return float((out - exact).abs().max() / (factor * rounding + 2**-10 * largest))


def errors(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    flips = torch.tensor([1, -1]).repeat(256) / 8  # sums of one sign would be done in fp32
    print("| Mean |", " | ".join(f"K = {depth}" for depth in _DEPTHS), "|")
    print("|---" * (1 + len(_DEPTHS)) + "|")
    for mean in _MEANS:
        pairs = (
            (torch.randn(512, k) + mean, (torch.randn(k, 512) + mean) * flips) for k in _DEPTHS
        )
        _row(mean, *(f"{share_of_bound(*matmul.laid_out('nt', a, b)):.2f}" for a, b in pairs))

    shares = defaultdict(list)
    half2_rounding.terms.clear()
    for x, weight, grad in _projections(args):
        shares["forward"].append(share_of_bound(x, weight.t()))
        shares["input's gradient"].append(share_of_bound(grad, weight, 3))
        shares["weight's gradient"].append(share_of_bound(grad.t(), x, 3, is_wide=True))
    print(f"\n| {args.model} | Products | Median | Worst | Above 1 |\n" + "|---" * 5 + "|")
    for name, each in shares.items():
        _row(name, len(each), f"{median(each):.2f}", f"{max(each):.2f}", sum(s > 1 for s in each))
    _show_chains()


def _projections(args: argparse.Namespace) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each layer's inputs, weights and incoming gradients, in one step of masked-LM training."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.BertForMaskedLM.from_pretrained(args.model).eval().requires_grad_(False)
    lines = args.text.read_text(encoding="utf-8").splitlines()
    texts = [" ".join(lines[row * 128 :][:128]) for row in range(args.tokens // 128)]
    ids = tokenizer(texts, truncation=True, max_length=128, return_tensors="pt").input_ids
    calls = []
    for layer in model.bert.encoder.layer[:: args.layer_step]:
        for module in filter(lambda each: type(each) is torch.nn.Linear, layer.modules()):
            module.register_forward_hook(lambda m, x, y: calls.append((x[0], m.weight, y)))
    model.bert.embeddings.LayerNorm.requires_grad_()
    loss = model(**_masked(ids, ids > 0, tokenizer.mask_token_id)).loss
    grads = torch.autograd.grad(1024 * loss, [y for _, _, y in calls])
    for (x, weight, _), grad in zip(calls, grads, strict=True):
        yield x.detach().flatten(0, 1), weight, grad.flatten(0, 1)


def _masked(ids: Tensor, real: Tensor, mask_id: int) -> dict[str, Tensor]:
    chosen = real & (torch.rand(ids.shape) < _MASKED_SHARE)
    labels, ids = ids.where(chosen, _IGNORED), ids.where(~chosen, mask_id)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def training(args: argparse.Namespace) -> None:
    """Both runs share the CPU's kernels, and so their dropout masks."""
    import transformers

    sentences = [line.lower().split()[:64] for line in args.text.open(encoding="utf-8")]
    common = Counter(word for sentence in sentences for word in sentence).most_common(1021)
    ids = {word: number for number, (word, _) in enumerate(common, 3)}  # after pad, mask, unknown
    rows = [torch.tensor([ids.get(word, 2) for word in each]) for each in sentences if each]
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
    config = transformers.BertConfig(vocab_size=1024, num_hidden_layers=1, **sizes)

    def train(is_half: bool) -> list[float]:
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(config).train()
        model = ff.accelerate(model, skip_padding=True, skip_logits=True)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
        scaler = torch.amp.GradScaler("cpu", 2**12, enabled=is_half)
        for _ in range(args.steps):
            chosen = [rows[index] for index in torch.randint(len(rows), (_SENTENCES,))]
            batch = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True)
            with torch.autocast("cpu", torch.float16, enabled=is_half):
                loss = model(**_masked(batch, batch > 0, 1)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if len(losses) % 50 == 0:
                print(f"step {len(losses)}: {losses[-1]:.4f}", file=sys.stderr)
        return losses

    runs = {"fp32": train(False)}
    with mock.patch.object(choice.kernels("cpu"), "matmul", _as_on_a_p100):
        runs["half2"] = train(True)
    print("| Products | First loss | Last loss | Mean of the last 20 |\n" + "|---" * 4 + "|")
    for name, losses in runs.items():
        _row(name, *(f"{loss:.4f}" for loss in (losses[0], losses[-1], fmean(losses[-20:]))))
    _show_chains()


def _as_on_a_p100(*arguments: Tensor | bool | None, **options: bool) -> None:
    recording.recordable(partial(half2_rounding.multiply, **options))(*arguments)


def _show_chains() -> None:
    terms = half2_rounding.terms
    print("\nTerms by chain:", {chain: f"{n / terms.total():.2%}" for chain, n in terms.items()})


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    reports = {report.__name__: report for report in (instructions, errors, training)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", choices=reports)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--tokens", type=int, default=2048, help="in rows of 128")
    parser.add_argument("--layer-step", type=int, default=1, help="2 takes every second layer")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.report != "instructions" and not args.text:
        parser.error(f"{args.report} needs --text")
    reports[args.report](args)


if __name__ == "__main__":
    main()
