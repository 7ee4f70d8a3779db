"""Other tools: exports, imports, and embeddings of given regions."""
