"""The state that seamkit stores on the host between runs."""
