"""Keeping a cluster busy, and writing what comes back."""
