"""The axes of a sweep, and the parameters that they give each cell."""
