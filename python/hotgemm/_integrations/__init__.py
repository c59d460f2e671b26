"""What other systems load: the plugin for vLLM, and solutions for FlashInfer-Bench."""
