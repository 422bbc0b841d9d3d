"""Random number generators that fill all the lanes of a vector at once."""
