"""What every part of a spec is made of: strict tables, names and time."""
