"""Classifiers and self-supervised pre-training, with no Dagster or DuckDB."""
