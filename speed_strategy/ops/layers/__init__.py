"""Linear layers on weights that the engine keeps in 16 bits, with as few autograd nodes and launches as they allow."""
