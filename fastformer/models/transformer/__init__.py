"""The encoder-decoder: its configuration, layers and search."""
