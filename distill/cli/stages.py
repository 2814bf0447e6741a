"""The commands that take a recipe."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from distill.evaluation.tables import print_report
from distill.recipe import load_recipe

if TYPE_CHECKING:
    from distill.pipeline import Run

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]


def _opened(recipe: str, overrides: list[str] | None) -> "AbstractContextManager[Run]":
    checked = load_recipe(recipe, overrides or ())
    from distill.pipeline import opened

    return opened(checked)


def run(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Generate, train, evaluate and export. Run it again and it resumes."""
    with _opened(recipe, overrides) as stages:
        from distill import ranks

        report = stages.all()
        if ranks.rank() == 0:
            print_report(report)


def generate(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Write the corpus: the target's own replies."""
    with _opened(recipe, overrides) as stages:
        stages.generate()


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train the drafter, after generating what the corpus lacks."""
    with _opened(recipe, overrides) as stages:
        stages.train()


COMMANDS = (run, generate, train)
