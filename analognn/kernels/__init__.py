"""Element-wise effects, written once as formulas and run as fused loops with keyed noise."""

from analognn.kernels.chain import Chain, StraightThrough, draws_noise, fusible
from analognn.kernels.context import observe, use_backend
from analognn.kernels.describe import formula_text
from analognn.kernels.elementwise import Elementwise
from analognn.kernels.rng.draws import Noise, normal, uniform
from analognn.kernels.rng.keys import derive, next_key, noise_scope, stream_id
from analognn.kernels.surrogate import straight_through

__all__ = [
    "Chain",
    "Elementwise",
    "Noise",
    "StraightThrough",
    "derive",
    "draws_noise",
    "formula_text",
    "fusible",
    "next_key",
    "noise_scope",
    "normal",
    "observe",
    "straight_through",
    "stream_id",
    "uniform",
    "use_backend",
]
