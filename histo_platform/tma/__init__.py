"""Tissue microarrays: find the cores, fit their grid and credit each core to a patient."""
