"""One Transformer layer for every model: a spec, a layout of its tokens, and two ways to run it."""
