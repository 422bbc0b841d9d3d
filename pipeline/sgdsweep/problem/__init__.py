"""What is learnt: from the choices of a spec to the arrays of one least-squares problem."""
