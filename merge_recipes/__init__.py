"""mergekit recipes and the robustness grid."""
