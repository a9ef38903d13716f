"""Follows what a task changes on its models during a run, so that a resume can restore it."""
