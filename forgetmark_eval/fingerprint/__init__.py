"""Make a fingerprint, embed it in a model, and test a suspect for it."""
