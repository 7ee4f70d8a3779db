"""A synthetic cohort with a planted survival signal. It shows the product, not biology."""
