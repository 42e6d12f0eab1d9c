"""Event handlers and iteration functions for MONAI's engines."""

from custom_components.utils.exports import create_lazy_exports

__getattr__, __all__ = create_lazy_exports(
    __name__,
    {
        "iterations": ["TrainingIteration", "InferenceIteration", "pass_case_to_metrics"],
        "checkpoint": ["ResumableCheckpoint"],
        "run_directory": ["RunDirectory"],
        "training_phase": ["JointPhaseHandler", "FreezeBatchNormHandler", "BatchNormMomentumHandler"],
        "training_stats": ["TrainingStatsHandler"],
        "savers": ["ResultSaver", "ScoreSaver"],
    },
)
