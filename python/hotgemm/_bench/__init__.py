"""The benchmark: what to measure, against whom, how, and how to show it."""
