"""The web page of `espnet2-aac demo`. It needs the extra `demo`."""
