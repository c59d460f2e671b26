"""Whole models. Only `quantizer` imports transformers, and only once a model of that library needs it."""
