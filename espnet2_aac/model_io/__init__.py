"""Reads and writes stored models: experiment folders, packed files and the authors' release."""
