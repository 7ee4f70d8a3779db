"""From whole-slide images to embeddings, clusters and survival models."""

__version__ = "0.1.0"
