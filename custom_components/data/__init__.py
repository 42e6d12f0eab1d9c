"""Datalists and their validation, the training cache, and datasets."""

from custom_components.utils.exports import create_lazy_exports

__getattr__, __all__ = create_lazy_exports(
    __name__,
    {
        "datalist": ["list_pairs"],
        "cache": ["MemmapCache"],
        "level_patches": ["LevelPatchDataset"],
        "patches": ["RandomPatchDataset"],
        "patch_reader": ["RandomPose"],
        "inference": ["InferenceDataset"],
        "validation": ["ValidationDataset"],
        "evaluation": ["EvaluationDataset"],
    },
)
