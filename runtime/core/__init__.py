"""The sandbox: its deployment on a provider, its plugin contexts and its tools."""
