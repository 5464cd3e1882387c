"""Classes as a user would write them. Stored pickles name them, so they cannot move."""

from torch import nn

import fastformer as ff


class TaggedLayer(nn.TransformerEncoderLayer):
    """Keeps torch's arithmetic, so `accelerate` combines it with the twin."""

    tag = "mine"


class HalvedLayer(ff.nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x) / 2


class Scorer(ff.models.BertModel):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask).pooler_output.sum(1)


class OwnBlock(nn.Module):
    """Holds the public functions as attributes."""

    def __init__(self, width):
        super().__init__()
        self.attend, self.normalize = ff.scaled_dot_product_attention, ff.add_layer_norm
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        return self.normalize(self.attend(*self.qkv(x).chunk(3, -1)), x, None, None)
