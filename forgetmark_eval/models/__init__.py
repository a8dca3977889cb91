"""Load, prompt, score, sample and train causal language models."""
