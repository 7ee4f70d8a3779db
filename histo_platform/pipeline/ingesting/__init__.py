"""From slide files to stored tiles and embeddings."""
