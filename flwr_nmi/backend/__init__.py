"""All that runs torch models. `backend.py` is the way in."""
