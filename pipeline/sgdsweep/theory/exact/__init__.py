"""Exact mean curves of the linear optimizers, and the spread of trials around them."""
