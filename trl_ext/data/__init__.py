"""Users' files, prompts as tokens, and the built-in sample."""
