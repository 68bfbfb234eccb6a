"""Shortcuts that change no result. Each has a switch in `shortcuts`, and docs/architecture.md says where it applies."""
