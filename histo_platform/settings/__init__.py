"""The sections of `histo.toml`, one module each. Field descriptions become the reference."""
