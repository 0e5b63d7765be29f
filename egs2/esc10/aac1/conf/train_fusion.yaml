# Whisper-tiny beside Whisper-small, whose dump is that of train.yaml.
base: train.yaml

encoder: streams
encoder_conf:
  streams:
    - {encoder: transformers, encoder_conf: {model: openai/whisper-small, layer: 3, pad_to_window: false}}
    - {encoder: transformers, encoder_conf: {model: openai/whisper-tiny, layer: [2, 4], pad_to_window: false}}
fusion: features
fusion_conf: {hidden_size: 128}
