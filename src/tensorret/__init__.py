"""Image retrieval and re-ranking as batched torch tensors."""
