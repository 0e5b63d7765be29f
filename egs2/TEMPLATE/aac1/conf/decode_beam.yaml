# The paper's baseline. It needs neither the embedder nor the fluency detector.
method: beam
