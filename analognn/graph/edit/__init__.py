"""Edits as data: the sites that they name, the modules that they add, and their keys in a state dict."""
