"""How good a ranker is, beside its baselines."""
