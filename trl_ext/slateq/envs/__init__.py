"""Environments, and the simulator."""
