"""The record of one step: every value, gradient and formula."""
