"""How much a micro-batch counts: by default, what its loss was divided by."""
