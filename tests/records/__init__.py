"""Files that are generated from the code, and committed. `make records` writes them anew."""
