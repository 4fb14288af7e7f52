"""The building blocks from which providers implement `Link`."""
