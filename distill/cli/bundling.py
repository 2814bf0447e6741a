"""The command that finds what an installation brings along."""

from distill.files import bundled


def recipes() -> None:
    """Print the folder of the bundled recipes. The configs for `accelerate launch` are in its accelerate/."""
    print(bundled("recipes"))


COMMANDS = (recipes,)
