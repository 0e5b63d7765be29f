"""Files: data directories, audio, caption tables, ark files, weights, downloads, atomic writes."""
