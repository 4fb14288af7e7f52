"""The handlers of the operations that run in a compartment."""
