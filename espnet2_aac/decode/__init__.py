"""Nucleus sampling, beam search and hybrid reranking."""
