"""The providers of the LLM seam. Each SDK is imported when its first request is made."""
