"""Training a reward model on preference pairs, labelled steps or error spans."""
