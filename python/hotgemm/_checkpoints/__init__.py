"""Reading quantized checkpoints. Each method of quantization has a module with a `Reader`."""
