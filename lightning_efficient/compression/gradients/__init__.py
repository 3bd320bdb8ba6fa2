"""The DDP hook that exchanges the gradient entries that reach a threshold."""
