"""BERT: its configuration, layers, heads, checkpoints and tokenizer."""
