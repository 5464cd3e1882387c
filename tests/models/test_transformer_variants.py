"""Other positions, and separate embeddings."""

import math

import pytest
import torch

from fastformer.blocks.layout import Layout
from fastformer.models import Transformer, TransformerConfig, sinusoids_2d
from fastformer.models.transformer.cache import CachedDecoder
from tests.models.test_transformer import LABELS, SOURCE, VARIANTS, small


@torch.no_grad()
@pytest.mark.parametrize("changes", VARIANTS[2:], ids=str)
def test_the_cache_and_a_saved_copy_give_the_same_logits(changes, tmp_path):
    model, target = small(**changes).eval(), torch.randint(1, 11, (3, 6))
    expected = model(SOURCE, SOURCE != 0, target).logits
    model.save_pretrained(tmp_path)
    model, source = Transformer.from_pretrained(tmp_path), Layout.packed(SOURCE != 0)
    decoder = CachedDecoder(model, model._encode(SOURCE, source), source)
    steps = [decoder.next_logits(target[:, : length + 1]) for length in range(6)]
    torch.testing.assert_close(torch.stack(steps, 1), expected)


def test_learned_positions_end():
    model = small(positions="learned", max_positions=4)
    with pytest.raises(ValueError, match="input_ids has a row of 5 tokens, and max_positions is 4"):
        model(SOURCE, SOURCE != 0, labels=LABELS)
    fitting = SOURCE[1:]  # padding takes no position
    assert model(fitting, fitting != 0, labels=LABELS[1:]).loss.isfinite()
    with pytest.raises(ValueError, match="decoder_input_ids has a row of 5"):
        model(fitting, fitting != 0, torch.ones(2, 5).long())
    assert model.generate(fitting, min_new_tokens=4).shape == (2, 5)
    with pytest.raises(ValueError, match="max_new_tokens is 5, and max_positions only 4"):
        model.generate(fitting, max_new_tokens=5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": "alibi"}, "positions must be one of sinusoidal, learned, rotary"),
        ({"positions": "rotary", "d_model": 12, "nhead": 4}, "an even d_model / nhead, not 3"),
    ],
)
def test_bad_configurations(changes, message):
    with pytest.raises(ValueError, match=message):
        TransformerConfig(**changes)


def test_the_table_for_patches():
    def waves(place):
        return [wave(place / period) for period in (1, 100) for wave in (math.sin, math.cos)]

    expected = [waves(row) + waves(column) for row in range(2) for column in range(3)]
    torch.testing.assert_close(sinusoids_2d(2, 3, 8), torch.tensor(expected))
    with pytest.raises(ValueError, match="width must be even"):
        sinusoids_2d(2, 3, 7)
