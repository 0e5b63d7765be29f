# DistilGPT2 as the decoder, with LoRA. The README has the command.
base: train.yaml

decoder: language_model
decoder_conf:
  pretrained: distilbert/distilgpt2
  prompt: "Sound:"      # each of its tokens costs as much as a caption's
  stack: 1              # a position for each keyword
  projector_size: 768
  lora_conf: {r: 16, target_modules: [c_attn, c_fc]}
tokenizer: distilbert/distilgpt2
tokenizer_conf: {}

epoch_clips: 1280
batch_size: 32
optim_conf: {lr: 2.0e-3, weight_decay: 0.05}
scheduler_conf: {warmup_steps: 30}
