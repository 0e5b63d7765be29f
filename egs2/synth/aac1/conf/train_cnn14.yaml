# The same model on a small, untrained CNN14 at 32 kHz.
base: train.yaml
encoder: cnn14
encoder_conf: {checkpoint: none, channels: 8}
model_conf: {downsample_stride: 1, downsample_kernel: 1}
