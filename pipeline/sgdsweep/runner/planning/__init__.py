"""What a sweep needs, what its store lacks of that, and what it costs."""
