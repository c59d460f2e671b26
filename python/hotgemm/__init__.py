"""Matrix multiplication for LLM inference on NVIDIA GPUs."""
