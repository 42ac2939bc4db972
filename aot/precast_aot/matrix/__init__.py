"""Reads a build matrix into a plan: every cell, with its jobs or the reason it has none."""
