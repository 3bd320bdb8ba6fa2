"""Local steps, and an exchange of the weight changes that reach a threshold."""
