"""What the recipes and commands share: flags, data options, and the report of a run."""
