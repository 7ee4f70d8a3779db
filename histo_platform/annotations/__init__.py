"""From annotation files to a label for each tile, and how pure they find the clusters."""
