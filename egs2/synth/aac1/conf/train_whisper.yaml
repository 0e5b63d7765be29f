# The same model on Whisper-tiny's encoder.
base: train.yaml
encoder: transformers
encoder_conf: {model: openai/whisper-tiny, pad_to_window: false}
