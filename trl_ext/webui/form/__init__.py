"""From the recipes' dataclasses to a form, and from what is typed there to a config. It runs in the worker."""
