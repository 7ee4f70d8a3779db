"""Tile classifiers: nearest neighbours, and partial fine-tuning."""
