"""The measured mean field: a curve for any rule that ignores the scale of the gradient."""
