"""Turns a plan into published artifacts: `build.build` is the way in."""
