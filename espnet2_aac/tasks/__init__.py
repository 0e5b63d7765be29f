"""Our model and task as ESPnet's trainer sees them."""
