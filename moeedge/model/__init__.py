"""What a model is: its spec, the one decoder, and how checkpoints map onto them."""
