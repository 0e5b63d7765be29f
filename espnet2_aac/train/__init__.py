"""What ESPnet's trainer is given: examples, batches, SpecAugment, a schedule, and safe checkpoints."""
