"""The 18 zero-shot tasks, before and after marking."""
