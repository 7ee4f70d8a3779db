"""From slide files to embeddings: reading, normalising and batching, overlapped."""
