"""Recognises a dataset on another rank or in a later start, by a sample of its examples."""
