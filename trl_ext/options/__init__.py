"""Declaring and checking options, with no knowledge of any task."""
