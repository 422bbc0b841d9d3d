"""The mean field of models with a weight matrix, whose state is a few Gram matrices."""
