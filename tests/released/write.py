"""Stores what a release writes, in a folder named for its commit.

Copy `tests/released` into a checkout of the release, and run this there, on Python 3.11 or later:

    python -m tests.released.write
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

import fastformer as ff
from fastformer.recipes.optimization import Updater
from tests.released import commands, interface, user_code
from tests.released.results import TEXTS, embeddings, results
from tests.released.user_transformers import TaggedMaskedLM

WIDTH, VOCABULARY = 8, 12
REAL = torch.arange(5) < torch.tensor([[5], [3]])
IDS = (torch.arange(10).view(2, 5) % 9 + 3) * REAL
TOKENS = {"input_ids": IDS, "attention_mask": REAL.long()}
MASKED = TOKENS | {"labels": IDS.where(REAL & (IDS % 2 == 0), -100)}
CLASSES = torch.tensor([0, 1])
BERT = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 16,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
FILES = {
    "text.txt": "The cat sat in Paris.\nA dog ran, not Anna!\nNew York dogs ran.\n\n" * 3,
    "sizes.json": json.dumps(BERT | {"vocab_size": 60}),
    "reviews.csv": "text,label\n"
    + "".join(
        f"{who} {verb},{verb}\n" for who, verb in product(("a cat", "dogs", "anna"), ("sat", "ran"))
    ),
    "tags.conll": "anna B-PER\nran O\nin O\nnew B-LOC\nyork I-LOC\n\ncats O\nin O\nparis B-LOC\n\n"
    * 2,
    "en.txt": "A dog runs.\nTwo men sit.\nThe big street\nHello!\n",
    "de.txt": "Ein Hund läuft.\nZwei Männer sitzen.\nDie große Straße\nHallo!\n",
}


def torch_models():
    """Yields a name, a model and its inputs, as the next two functions do."""
    x, y = torch.randn(2, 5, WIDTH), torch.randn(2, 4, WIDTH)
    sizes = {"dim_feedforward": WIDTH, "dropout": 0.0, "batch_first": True}
    source = {"src": x, "src_key_padding_mask": ~REAL}
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    pair = source | {"tgt": y, "tgt_mask": causal, "memory_key_padding_mask": ~REAL}

    def encoder(layer_class, **options):
        layer = layer_class(WIDTH, 2, **sizes, **options)
        return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    yield "ff-transformer", ff.nn.Transformer(WIDTH, 2, 1, 1, **sizes), pair
    yield "transformer", ff.accelerate(nn.Transformer(WIDTH, 2, 1, 1, **sizes)), pair
    model = encoder(nn.TransformerEncoderLayer, norm_first=True, activation="gelu")
    yield "encoder-skip_padding", ff.accelerate(model, skip_padding=True), source
    model = ff.accelerate(nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, batch_first=True))
    yield "attention", model, {"query": y, "key": x, "value": x, "key_padding_mask": ~REAL}
    model = encoder(user_code.TaggedLayer)
    yield "subclass-skip_padding", ff.accelerate(model, skip_padding=True), source
    yield "ff-subclass", user_code.HalvedLayer(WIDTH, 2, **sizes), source
    yield "functions", user_code.OwnBlock(WIDTH), {"x": x}


def own_models():
    config = ff.models.BertConfig(**BERT | {"num_hidden_layers": 2}, vocab_size=VOCABULARY)
    yield "bert", ff.models.BertModel(config), TOKENS | {"output_hidden_states": True}
    config = ff.models.BertConfig(**BERT, vocab_size=VOCABULARY)
    inputs = MASKED | {"next_sentence_label": CLASSES}
    yield "bert-pretraining", ff.models.BertForPreTraining(config), inputs
    inputs = TOKENS | {"labels": CLASSES}
    yield "bert-classifier", ff.models.BertForSequenceClassification(config), inputs
    inputs = TOKENS | {"labels": (IDS % 2).where(REAL, -100)}
    yield "bert-tagger", ff.models.BertForTokenClassification(config), inputs
    yield "bert-subclass", user_code.Scorer(config), TOKENS
    sizes = {"vocab_size": VOCABULARY, "d_model": WIDTH, "nhead": 2, "dim_feedforward": WIDTH}
    sizes |= {"num_encoder_layers": 1, "num_decoder_layers": 1, "dropout": 0.0}
    inputs = TOKENS | {"labels": IDS.where(REAL, -100).flip(0)}
    for name, norm_first in (("translator", False), ("translator-norm_first", True)):
        config = ff.models.TransformerConfig(**sizes, norm_first=norm_first)
        yield name, ff.models.Transformer(config), inputs


def hugging_face_models():
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = {
        "distilbert": {"dim": WIDTH, "hidden_dim": WIDTH, "n_heads": 2, "n_layers": 1}
        | {"max_position_embeddings": 16, "dropout": 0.0, "attention_dropout": 0.0},
        "gpt2": {"n_embd": WIDTH, "n_inner": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": 16}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False},
        "llama": BERT | {"num_key_value_heads": 1, "use_cache": False},
    }

    def configure(kind):
        return transformers.AutoConfig.for_model(kind, **tokens, **settings.get(kind, BERT))

    def build(kind, head="", **options):
        return getattr(transformers, f"AutoModel{head}").from_config(configure(kind), **options)

    both = {"skip_padding": True, "skip_logits": True}
    for kind in ("bert", "roberta", "xlm-roberta", "distilbert"):
        yield kind, ff.accelerate(build(kind)), TOKENS
        yield f"{kind}-both-flags", ff.accelerate(build(kind, "ForMaskedLM"), **both), MASKED
    model = ff.accelerate(build("bert", "ForSequenceClassification"), skip_padding=True)
    yield "bert-skip_padding", model, TOKENS | {"labels": CLASSES}
    model = ff.accelerate(build("bert", "ForPreTraining"), skip_logits=True)
    yield "bert-skip_logits", model, MASKED | {"next_sentence_label": CLASSES}
    yield "bert-subclass", ff.accelerate(TaggedMaskedLM(configure("bert")), **both), MASKED
    yield "llama", ff.accelerate(build("llama", "ForCausalLM")), TOKENS
    yield "gpt2-by-name", build("gpt2", "ForCausalLM", attn_implementation="fastformer"), TOKENS


def write_models(folder, models, **facts):
    folder.mkdir()
    for name, model, inputs in models:
        with torch.no_grad():  # zero biases and unit norms would hide a mix-up
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
        stored = {"inputs": inputs, "results": results(model, inputs), **facts}
        torch.save(stored | {"model": model}, folder / f"{name}.pt")


def write_commands(folder):
    """A finished run, and one of each kind that Ctrl-C stopped halfway."""
    folder.mkdir()
    update = Updater.update

    def interrupt_halfway(updater, batch, sizes, step, rate):
        if step == commands.STEPS // 2:
            os.kill(os.getpid(), signal.SIGINT)
        return update(updater, batch, sizes, step, rate)

    with chdir(folder):
        for name, text in FILES.items():
            Path(name).write_text(text, "utf-8")
        assert commands.run(f"{commands.TRAINING['pretraining']} --out pretrained")[0] == 0
        shutil.rmtree("pretrained/checkpoints")
        with mock.patch.object(Updater, "update", interrupt_halfway):
            for name, line in commands.TRAINING.items():
                assert commands.run(f"{line} --out {name}")[0] == 130
        for lock in Path().glob("*/.lock"):
            lock.unlink()
        printed = {name: commands.run(line) for name, line in commands.INFERENCE.items()}
    with tempfile.TemporaryDirectory() as copy, chdir(copy):
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        losses = {name: commands.resume(name) for name in commands.TRAINING}
    write_json(folder / "expected.json", {"printed": printed, "losses": losses})


def write_objects(release):
    """Everything else that can be pickled, and the results of the model folders."""
    embedder = ff.models.BertEmbedder.from_pretrained(release / "commands/pretrained")
    with torch.no_grad(), ff.trace() as calls:
        outputs = {name: model.eval()(**inputs) for name, model, inputs in own_models()}
    objects = {
        "embedder": embedder,
        "embeddings": embeddings(embedder),
        "embedded": embedder.tokens(TEXTS)[0],
        "outputs": [outputs["bert-classifier"], outputs["translator"]],
        "call": calls[0],
        "public": interface.public_objects(),
    }
    (release / "objects.pickle").write_bytes(pickle.dumps(objects))
    configs = [ff.models.BertConfig.preset("tiny"), ff.models.TransformerConfig.preset("tiny")]
    torch.save(configs, release / "configs.pt")

    folders = {}
    for name, model, inputs in own_models():
        if name in ("bert-pretraining", "bert-tagger", "translator"):
            model.save_pretrained(release / "folders" / name)
            folders[name] = type(model).__name__, inputs, results(model, inputs)
    torch.save(folders, release / "folders/expected.pt")


def write_json(path, data):
    path.write_text(json.dumps(data, indent=1, ensure_ascii=False) + "\n", "utf-8")


def main():
    git = ["git", "-C", Path(ff.__file__).parent, "rev-parse", "--short=7", "HEAD"]
    release = Path(__file__).resolve().parent / subprocess.check_output(git, text=True).strip()
    release.mkdir()
    torch.manual_seed(0)
    write_models(release / "nn", torch_models())
    write_models(release / "models", own_models())
    write_models(
        release / "huggingface", hugging_face_models(), transformers=transformers.__version__
    )
    write_commands(release / "commands")
    write_objects(release)
    described = {"signatures": interface.signatures(), "flags": interface.flags()}
    write_json(release / "interface.json", described)


if __name__ == "__main__":
    main()
