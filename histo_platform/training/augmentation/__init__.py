"""Random changes to batches of images, on their device: float (n, 3, h, w), from 0 to 1."""
