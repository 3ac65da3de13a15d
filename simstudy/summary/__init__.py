"""Summaries of the result tables. They know nothing about engines."""
