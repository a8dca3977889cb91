"""The seven tables of the ForgetMark paper, for any model."""
