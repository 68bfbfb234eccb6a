"""Ranking heads that choose among a language model's own replies."""
