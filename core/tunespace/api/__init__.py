"""All that a plugin imports: the hooks, the components, and the analyses that plugins share.

Nothing here depends on the rest of tunespace.
"""

from tunespace.environment import require_supported_tvm

require_supported_tvm()

from tunespace.api import cuda, ir, nvcc
from tunespace.api.backend import Backend, Binary, Stopwatch
from tunespace.api.block import Block, extent_of, inline_consumers, inline_producers, producer_of, top_blocks
from tunespace.api.components import (
    EVERY_FAMILY,
    OUTSIDE_LOCK,
    Component,
    Context,
    Declined,
    Mutator,
    NamedTarget,
    Phase,
    Postproc,
    RuleSet,
    ScheduleRule,
    require_positive,
)
from tunespace.api.contraction import Axis, Contraction, Operand, coordinates, find_contraction
from tunespace.api.core_tensorization import CoreTensorization
from tunespace.api.cpu import parallelize
from tunespace.api.describe import copy_intrinsic, fill_intrinsic, matmul_intrinsic
from tunespace.api.fusion import FusedContraction, find_fused_contraction, inlined_blocks
from tunespace.api.gpu import bind_threads, cooperative_fetch, pad_rows, spread, thread_options
from tunespace.api.hooks import API_VERSION, Rule, hookimpl
from tunespace.api.intrinsics import Fragment, Instruction, IntrinGroup, Intrinsics, instructions_of
from tunespace.api.kernel_rule import BuildCost, ExternalSource, KernelRule, Knobs, KnobSpace, Lowered
from tunespace.api.matmul_form import MatmulForm, to_matmul
from tunespace.api.resources import check_resources
from tunespace.api.sampling import choose, common_tile, fit_levels, tile_sizes
from tunespace.api.stock import TvmMutator, TvmPostproc, TvmRule
from tunespace.api.target import Numerics, Target
from tunespace.api.tensorization import WarpTensorization, tensorize_annotated
from tunespace.api.vectors import vector_lanes

__all__ = [
    "API_VERSION",
    "EVERY_FAMILY",
    "OUTSIDE_LOCK",
    "Axis",
    "Backend",
    "Binary",
    "Block",
    "BuildCost",
    "Component",
    "Context",
    "Contraction",
    "CoreTensorization",
    "Declined",
    "ExternalSource",
    "Fragment",
    "FusedContraction",
    "Instruction",
    "IntrinGroup",
    "Intrinsics",
    "KernelRule",
    "KnobSpace",
    "Knobs",
    "Lowered",
    "MatmulForm",
    "Mutator",
    "NamedTarget",
    "Numerics",
    "Operand",
    "Phase",
    "Postproc",
    "Rule",
    "RuleSet",
    "ScheduleRule",
    "Stopwatch",
    "Target",
    "TvmMutator",
    "TvmPostproc",
    "TvmRule",
    "WarpTensorization",
    "bind_threads",
    "check_resources",
    "choose",
    "common_tile",
    "cooperative_fetch",
    "coordinates",
    "copy_intrinsic",
    "cuda",
    "extent_of",
    "fill_intrinsic",
    "find_contraction",
    "find_fused_contraction",
    "fit_levels",
    "hookimpl",
    "inline_consumers",
    "inline_producers",
    "inlined_blocks",
    "instructions_of",
    "ir",
    "matmul_intrinsic",
    "nvcc",
    "pad_rows",
    "parallelize",
    "producer_of",
    "require_positive",
    "spread",
    "tensorize_annotated",
    "thread_options",
    "tile_sizes",
    "to_matmul",
    "top_blocks",
    "vector_lanes",
]
