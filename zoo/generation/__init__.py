"""Only for unpickling: see `reply.py`."""
