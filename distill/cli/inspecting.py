"""The command that shows what a data file trains on."""

COMMANDS = ()
