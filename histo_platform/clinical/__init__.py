"""From a clinical table, as it was saved, to one record per patient."""
