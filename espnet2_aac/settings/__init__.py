"""Every setting, with its default: that of the published system."""
