"""The sources of batch gradients: exact laws, drawn samples and the rows of a table."""
