"""What people read of a store: tables and findings."""
