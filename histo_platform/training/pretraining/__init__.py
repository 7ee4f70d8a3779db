"""DINO: adapting an encoder to unlabelled tissue."""
