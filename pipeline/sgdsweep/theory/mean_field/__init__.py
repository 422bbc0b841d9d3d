"""Mean-field curves: approximations for methods that have no exact mean."""
