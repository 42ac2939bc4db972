"""One module a command. Each imports the builder's packages only when it runs, so that the
commands for a serving machine work on the plain install."""
