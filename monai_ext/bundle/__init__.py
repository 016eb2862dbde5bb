"""The functions that the bundles' configs call."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "adapt_components": "components",
    "add_organs": "data",
    "apply_default_overlays": "settings",
    "build_pseudo_labeler": "networks",
    "can_fine_tune": "fine_tuning",
    "check_settings": "settings",
    "compute_epochs": "fine_tuning",
    "compute_head_rate_factor": "fine_tuning",
    "compute_learning_rate": "fine_tuning",
    "configure_command_line": "context",
    "describe_model": "inference",
    "find_context": "context",
    "get_tracking_uri": "training",
    "initialize_network": "networks",
    "list_input_scans": "inference",
    "load_labeled_data": "data",
    "load_trained_network": "networks",
    "needs_phantoms": "data",
    "plan_task": "planning",
    "read_initial_metadata": "fine_tuning",
    "resolve_user_path": "settings",
    "restore_run_config": "snapshot",
    "run_training": "training",
    "select_evaluation_cases": "data",
    "select_grid": "training",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
