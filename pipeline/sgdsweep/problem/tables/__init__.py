"""Read tables as people save them. `reader.py` is the entry point."""
