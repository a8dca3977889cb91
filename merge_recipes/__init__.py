"""mergekit recipes and the robustness grid."""

from typing import TYPE_CHECKING

from forgetmark_eval.lazy import lazy_exports

if TYPE_CHECKING:
    from forgetmark_eval.merge_recipes.config import GridConfig
    from forgetmark_eval.merge_recipes.grid import plan_grid, run_grid
    from forgetmark_eval.merge_recipes.results import Grid, GridPlan

__all__ = ["Grid", "GridConfig", "GridPlan", "plan_grid", "run_grid"]

__getattr__ = lazy_exports(
    __name__, {"config": ["GridConfig"], "grid": ["plan_grid", "run_grid"], "results": ["Grid", "GridPlan"]}
)
