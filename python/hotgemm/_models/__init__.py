"""Whole models. transformers is imported only once a model of that library needs it."""
