"""Which tensors are alive, how large they are, and whose they are."""
