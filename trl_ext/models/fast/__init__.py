"""Shortcuts that change no result. Each has a switch in `shortcuts`, and docs/speed.md says where it applies."""
