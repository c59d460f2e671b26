"""Solutions for FlashInfer-Bench."""
