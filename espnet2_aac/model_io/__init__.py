"""Models on disk: experiment folders, packed files and the authors' release."""
