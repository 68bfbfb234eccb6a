"""Writing completions and playing episodes. Nothing here needs a Trainer."""
