"""The training loop, with its compiled steps, checkpoints, metrics and evaluation."""
