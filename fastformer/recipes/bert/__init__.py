"""Pre-training BERT, fine-tuning it on classes or tags, and labelling new text."""
