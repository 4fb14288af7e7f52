"""seamkit beside its peers, and against its own budgets. `scripts/benchmark` runs it."""
