"""Keeps a copied workspace coherent with the host's: watching both, and deciding when to sync."""
