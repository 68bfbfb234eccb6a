"""The commands of `trl-ext` that are no recipes, one to a file."""
