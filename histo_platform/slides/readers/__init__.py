"""One reader for each family of formats. Each returns a `Scan`."""
