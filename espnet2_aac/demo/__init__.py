"""Serves the web page of `espnet2-aac demo`, and its HTTP route. It needs the extra `demo`."""
