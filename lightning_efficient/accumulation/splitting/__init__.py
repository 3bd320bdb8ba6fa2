"""Running one batch in parts, for the loss and the gradient of the whole."""
