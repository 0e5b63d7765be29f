"""What is computed once for training and decoding to read: audio, encoder features, caption embeddings."""
