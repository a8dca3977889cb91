"""Audit releases that anyone made, with no shadows and no training."""
