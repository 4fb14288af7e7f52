"""The template that `seamkit init --plugin` copies."""
