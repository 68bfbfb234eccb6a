"""Runs as they lie on disk, and their processes. It imports no trainer, so it works as soon as the page is up."""
