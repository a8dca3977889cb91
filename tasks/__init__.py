"""lm-eval tasks. This folder is what `--include_path` takes."""
