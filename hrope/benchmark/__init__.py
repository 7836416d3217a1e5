"""`hrope-benchmark`: put encodings on trial against RoPE, each at its own best learning rate."""
