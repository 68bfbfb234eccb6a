"""The ranker: its network, its inputs and its outputs."""
