"""Constituency parsing: the encoder-decoder writes a linearised tree."""
