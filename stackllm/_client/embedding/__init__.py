"""The clients for embeddings."""
