"""Captions audio with a trained model."""
