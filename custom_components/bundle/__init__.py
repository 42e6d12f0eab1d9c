"""The interface to MONAI's bundle runner: paths, settings, devices, weights and MONAI Label."""

from custom_components.utils.exports import create_lazy_exports

__getattr__, __all__ = create_lazy_exports(
    __name__,
    {
        "location": ["BUNDLES", "find_bundle_root", "validate_version"],
        "command_line": ["resolve_paths"],
        "runner": [
            "prepare_run",
            "init_process_group",
            "wrap_distributed",
            "prepare_training_data",
            "configure_level_heads",
            "run_evaluation",
            "measure_corrections",
            "hash_pipeline",
        ],
        "devices": ["select_device", "select_batch_size"],
        "weights": [
            "load_network",
            "read_encoder_channels",
            "read_norm",
            "has_bundled_level_heads",
            "describe_provenance",
        ],
        "monai_label": ["is_started_by_monai_label", "find_served_weights"],
    },
)
