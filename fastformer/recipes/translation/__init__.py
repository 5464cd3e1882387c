"""Training the encoder-decoder on parallel text, and translating with it."""
