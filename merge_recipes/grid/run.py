"""Does the mark survive? Fingerprints by changes by strengths, with the unmarked target as a negative control."""

import shutil
from pathlib import Path

import yaml

from forgetmark_eval.files.configs import read_config
from forgetmark_eval.files.writing import exclusive, file_stem, save_result, write_text
from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.jobs.runner import run_jobs
from forgetmark_eval.merge_recipes.grid.config import GridConfig
from forgetmark_eval.merge_recipes.grid.planning import Planned, Planner
from forgetmark_eval.merge_recipes.grid.results import Figures, Grid, GridPlan
from forgetmark_eval.merge_recipes.merging import release_sources
from forgetmark_eval.merge_recipes.names import recipe_data
from forgetmark_eval.models.options import LoadOptions

ConfigSource = GridConfig | Path | str


def run_grid(
    config: ConfigSource, output: Path | str, *, scheduler: str | None = None, load: LoadOptions | None = None
) -> Grid:
    """Run `config`, here or on a Dask `scheduler`, into `output`. A failed cell is recorded, and retried next time."""
    config, output = read_config(GridConfig, config), Path(output)
    jobs, cells = Planner(config, output, load).jobs(), []
    with exclusive(output):
        # A kill leaves the merge that was under way.
        shutil.rmtree(output / "scratch" / "merges", ignore_errors=True)
        _clear_tuning(output, keep=jobs)
        recipes = [_save_recipe(planned, output) for planned in jobs]
        cache = Cache(output / "cache")
        outcomes = run_jobs([planned.job for planned in jobs], cache, scheduler=scheduler, label="Cells")
        release_sources()
        _clear_tuning(output, keep=[job for job, outcome in zip(jobs, outcomes, strict=True) if outcome.error])
        for planned, recipe, outcome in zip(jobs, recipes, outcomes, strict=True):
            for place, cell in enumerate(planned.cells):
                figures = None if outcome.error else Figures.model_validate(outcome.result[place])
                cells.append(cell.model_copy(update={"recipe": recipe, "figures": figures, "error": outcome.error}))
        grid = Grid(utility=config.utility, cells=cells)
        save_result(grid, output / "grid.json")
    return grid


def plan_grid(config: ConfigSource, output: Path | str, *, load: LoadOptions | None = None) -> GridPlan:
    """List the cells and what they need. Nothing is written."""
    jobs, cache = Planner(read_config(GridConfig, config), Path(output), load).jobs(), Cache(Path(output, "cache"))
    return GridPlan(
        cells=[cell for planned in jobs for cell in planned.cells],
        cached=[cache.get(planned.job.inputs) is not None for planned in jobs for _ in planned.cells],
        memory_gib=max(planned.memory for planned in jobs) / 2**30,
        disk_gib=max(planned.disk for planned in jobs) / 2**30,
    )


def _clear_tuning(output: Path, keep: list[Planned]) -> None:
    """A checkpoint is several times the size of the model."""
    tuning = Cache(output / "scratch" / "tuning")
    for folder in set(tuning.folder.glob("*")) - {tuning.path(planned.job.inputs) for planned in keep}:
        shutil.rmtree(folder, ignore_errors=True)


def _save_recipe(planned: Planned, output: Path) -> str | None:
    if planned.recipe is None:
        return None
    cell, text = planned.cells[0], yaml.safe_dump(recipe_data(planned.recipe, {}), sort_keys=False)
    stem = file_stem(f"{cell.subject} {cell.change} {cell.strengths[0]}")
    name = f"recipes/{stem}-{digest(text)[:8]}.yaml"
    write_text(output / name, text)
    return name
