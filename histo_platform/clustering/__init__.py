"""K-means on embeddings, and the cluster fractions of patients."""
