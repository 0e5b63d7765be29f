# The paper's decoding, without the fluency filter.
fluency: false
batch_size: 16
