"""From slide files to tiles: formats, scale, tissue detection and quality control."""
