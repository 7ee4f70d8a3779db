"""Schemas, commit records and the DuckDB catalog."""
