"""A user's subclass of a Hugging Face model. A stored pickle names it, so it cannot move."""

from transformers import BertForMaskedLM


class TaggedMaskedLM(BertForMaskedLM):
    tag = "mine"
