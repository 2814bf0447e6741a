"""The commands that take a recipe."""

import json
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from distill.cli.printing import print_report, show
from distill.evaluation.tables import Sheet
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


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    devices: Annotated[int | None, Option(min=1, help="Devices like this machine's. Default: its GPUs.")] = None,
    strategy: Annotated[Literal["ddp", "fsdp2", "zero1", "zero2", "zero3"], Option(case_sensitive=False)] = "ddp",
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON, in bytes and seconds.")] = False,
) -> None:
    """Predict memory, disk and time from the target's config, without its weights."""
    checked = load_recipe(recipe, overrides or ())
    from distill.planning.job import in_units
    from distill.planning.plan import Plan

    found = Plan(checked, devices, strategy).figures()
    if as_json:
        print(json.dumps(found))
        return
    stages = zip(found["memory"], found["memory"].values(), found["disk"].values(), strict=True)
    seconds = found["seconds"] | {"whole run": sum(found["seconds"].values())}
    rows = [
        [stage, in_units(memory), in_units(disk), str(timedelta(seconds=seconds[stage]))]
        for stage, memory, disk in (*stages, ("whole run", found["peak_memory"], found["peak_disk"]))
    ]
    rows.append(["available here", in_units(found["memory_available"]), in_units(found["disk_available"])])
    lacking = [name for name in ("memory", "disk") if found[f"peak_{name}"] > found[f"{name}_available"]]
    show(
        f"{found['target']} on {found['devices']} × {found['hardware']}: about {found['reply_tokens']:,} reply tokens, "
        f"for a drafter of {found['drafter_weights'] / 1e6:,.0f} million weights.",
        Sheet(["", "Memory per device", "Disk", "Time"], rows),
        "",
        f"It needs more {' and '.join(lacking)} than there is here." if lacking else "It fits on this machine.",
    )


COMMANDS = (run, generate, train, plan)
