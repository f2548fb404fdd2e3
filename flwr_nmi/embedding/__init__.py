"""Public data and weights in, embeddings out."""
