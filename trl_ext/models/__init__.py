"""Causal and encoder-decoder policies behind one interface: loading, sampling, scoring, and the critic."""
