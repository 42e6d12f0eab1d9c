"""Dictionary transforms: loading, resampling, augmentation and component filters."""

from custom_components.utils.exports import create_lazy_exports

__getattr__, __all__ = create_lazy_exports(
    __name__,
    {
        "loading": ["LoadCTImaged", "LoadAlignedLabeld"],
        "masks": ["ApplyIgnoreMaskd"],
        "labels": ["LabelMap"],
        "levels": ["LabelVertebraed"],
        "grid": ["GridPlanner"],
        "spatial": ["CropAndResampled", "RestoreOriginalGridd"],
        "component_filters": ["FilterAirwayComponentsd", "FilterSpineComponentsd"],
        "augmentation": [
            "RandScaleAttenuationd",
            "RandBoneLossd",
            "RandReconstructionKerneld",
            "RandCorrelatedNoised",
            "RandThickSlicesd",
            "RandBlurBranchesd",
            "RandTruncateFOVd",
        ],
        "pathology": [
            "RandLungDiseased",
            "RandEndotrachealTubed",
            "RandAirwayCompressiond",
            "RandSpinalHardwared",
        ],
        "slice_augmentation": ["RandSliceMorphologyd", "RandSliceDistortiond"],
    },
)
