"""BiAT and TSC in PyTorch, written from the papers: a parity check and the speed baseline."""
