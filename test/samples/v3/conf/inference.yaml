method: beam
beam_conf: {max_length: 8}
fluency: false
