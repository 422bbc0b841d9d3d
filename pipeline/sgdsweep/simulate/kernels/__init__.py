"""The compiled loops that advance runs, and the recorder that they share."""
