"""Users' functions: snapshots of what they read, their digests, and their compilation."""
