"""The supervised warm start, and writing with a model outside of training."""
