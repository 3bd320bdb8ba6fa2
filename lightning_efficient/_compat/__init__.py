"""Every private name of torch and Lightning, and every patch, each with its reason."""
