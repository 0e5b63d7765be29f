"""One module a corpus, with `download_<name>` and `prepare_<name>`."""
