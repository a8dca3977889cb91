"""mergekit recipes and the robustness grid."""

# Lazy, so that start-up does not wait for torch.
lazy from .changes.base import CHANGES as CHANGES, Change as Change, OneOrMore as OneOrMore
lazy from .grid.config import GridConfig as GridConfig
lazy from .grid.results import Grid as Grid, GridPlan as GridPlan
lazy from .grid.run import plan_grid as plan_grid, run_grid as run_grid
