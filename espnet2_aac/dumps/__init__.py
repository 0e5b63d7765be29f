"""Computes once what training and decoding read many times: audio, encoder features and caption embeddings."""
