"""The training stages. Back ends name theirs in `BackEnd.training_stages`."""

from anger.training.stages.ar import ARFitStage
from anger.training.stages.base import Stage
from anger.training.stages.gmm import EMStage, InitialisationStage, MAPAdaptationStage
from anger.training.stages.gradient import GradientDescentStage
from anger.training.stages.pooled import PooledFitStage
from anger.training.stages.scoring import CalibrationStage, EvaluationStage

# In the order in which they run.
STAGES: dict[str, type[Stage]] = {
    "ar_fit": ARFitStage,
    "gmm_initialisation": InitialisationStage,
    "em": EMStage,
    "map_adaptation": MAPAdaptationStage,
    "gradient_descent": GradientDescentStage,
    "pooled_fit": PooledFitStage,
    "calibration": CalibrationStage,
    "test": EvaluationStage,
}
