"""Optional, quicker ways to run a model. `selection.py` lists them."""
