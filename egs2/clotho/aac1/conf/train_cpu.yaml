# The paper's structure at a small size, with no large download.

encoder: beats
encoder_conf:
  checkpoint: none      # untrained
  layer: 2
  sizes: {patch_width: 64, width: 64, ffn_size: 128, heads: 4, layers: 2}

model_conf: {width: 64, embedding_hidden_size: 128}
postencoder_conf: {layers: 1, heads: 2, ffn_size: 128}
decoder_conf: {layers: 2, heads: 4, ffn_size: 128}

embedder: sentence_transformers
embedder_conf:
  model: sentence-transformers/all-MiniLM-L6-v2

max_epoch: 10
batch_size: 4
accum_grad: 1
optim_conf: {lr: 3.0e-3}
scheduler_conf: {warmup_steps: 10}
