"""The stages of a compilation, each with its condition and its passes in order."""

from irc.ir.graph import Graph
from irc.ops.quantization import Quantization
from irc.options import Options, Precision
from irc.passes.expand.lower_attention import lower_attention
from irc.passes.expand.lower_norms import lower_norms
from irc.passes.expand.lower_powers import lower_powers
from irc.passes.expand.lower_reductions import lower_reductions
from irc.passes.expand.lower_resizes import lower_resizes
from irc.passes.expand.lower_softmax import lower_softmax
from irc.passes.layout.assign_layouts import assign_layouts
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.layout.canonicalize_norms import canonicalize_norms
from irc.passes.layout.fold_pixels import fold_pixels
from irc.passes.layout.keep_channels import keep_channels
from irc.passes.layout.unflatten_products import unflatten_products
from irc.passes.lower.decompose_conv3d import decompose_conv3d
from irc.passes.lower.fold_stems import fold_stems, fold_wide_stems
from irc.passes.lower.fuse_elementwise import fuse_elementwise
from irc.passes.lower.fuse_epilogues import fuse_epilogues, fuse_expansions
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.lower.lower_elementwise import lower_elementwise
from irc.passes.lower.lower_matmul import lower_matmul
from irc.passes.lower.lower_pools import lower_pools
from irc.passes.lower.lower_recurrent import lower_recurrent
from irc.passes.lower.lower_shuffles import lower_shuffles
from irc.passes.lower.split_phases import split_phases
from irc.passes.lower.tile_attention import tile_attention
from irc.passes.lower.transpose_by_products import transpose_by_products
from irc.passes.placement.check_overflow import check_overflow
from irc.passes.placement.place import place
from irc.passes.placement.place_conversions import place_conversions
from irc.passes.precision.choose_precision import choose_precision
from irc.passes.precision.find_ranges import find_ranges
from irc.passes.precision.masks import clamp_masks
from irc.passes.precision.meet_budget import meet_budget
from irc.passes.precision.proofs import require_float32
from irc.passes.precision.slow_states import find_slow_states
from irc.passes.precision.sum_in_float32 import sum_in_float32
from irc.passes.quantization.fuse import fuse_integer_epilogues
from irc.passes.quantization.hoist import hoist_rounding
from irc.passes.quantization.lower import lower_quantized
from irc.passes.quantization.marks import gather_quantization
from irc.passes.quantization.quantize import quantize
from irc.passes.quantization.split_depth import split_depthwise_taps
from irc.passes.recognize.recognize_activations import recognize_activations
from irc.passes.recognize.recognize_guards import recognize_guards
from irc.passes.recognize.recognize_norms import recognize_norms
from irc.passes.resolve.accept_images import accept_images
from irc.passes.resolve.infer_groups import infer_groups
from irc.passes.resolve.resolve_pads import resolve_pads
from irc.passes.resolve.shrink_frames import shrink_frames
from irc.passes.rewrite import Stage
from irc.passes.simplify.bypass_concats import bypass_concats
from irc.passes.simplify.fold_constants import fold_constants
from irc.passes.simplify.fold_crops import fold_crops
from irc.passes.simplify.fold_dilations import fold_dilations
from irc.passes.simplify.fold_input_scales import fold_input_scales
from irc.passes.simplify.fold_norms import fold_norms
from irc.passes.simplify.fold_pads import fold_pads
from irc.passes.simplify.fold_repeats import fold_repeats
from irc.passes.simplify.fold_scales import fold_scales
from irc.passes.simplify.merge_duplicates import merge_duplicates
from irc.passes.simplify.remove_dead_code import remove_dead_code
from irc.passes.simplify.simplify_moves import simplify_moves
from irc.passes.step.carry_states import carry_states
from irc.passes.step.lay_out_caches import lay_out_caches
from irc.passes.step.make_step import make_step
from irc.passes.step.narrow_rings import narrow_rings


def _always(graph: Graph, options: Options) -> bool:
    return True


def _has_shapes(graph: Graph, options: Options) -> bool:
    """Whether all shapes are known. Until then the graph computes shapes, which must stay exact."""
    return graph.is_static


def _runs_in_steps(graph: Graph, options: Options) -> bool:
    return graph.is_static and bool(options.step or options.states)


def _uses_int8(graph: Graph, options: Options) -> bool:
    marks = (node for node in graph if isinstance(node.op, Quantization))
    is_quantized = any(not graph.is_constant(node.name) for node in marks)
    return graph.is_static and (is_quantized or options.precision is Precision.INT8)


PIPELINE = [
    Stage(
        "resolve",
        _always,
        [
            accept_images,
            resolve_pads,
            infer_groups,
            remove_dead_code,
            recognize_guards,
            fold_constants,
            merge_duplicates,
        ],
    ),
    Stage("step", _runs_in_steps, [find_slow_states, carry_states, make_step]),
    Stage("recognize", _always, [hoist_rounding, recognize_activations, recognize_norms]),
    Stage("analyse", _has_shapes, [clamp_masks, find_ranges, require_float32, meet_budget]),
    Stage(
        "canonicalize",
        _always,
        [
            shrink_frames,
            canonicalize_norms,
            canonicalize_formats,
            fold_repeats,
            lower_recurrent,
            bypass_concats,
            fold_dilations,
            lower_matmul,
        ],
    ),
    Stage("layout", _has_shapes, [assign_layouts, unflatten_products]),
    Stage("simplify", _always, [simplify_moves, keep_channels, fold_pads, fold_crops]),
    Stage(
        "lower",
        _has_shapes,
        [
            lay_out_caches,
            lower_shuffles,
            lower_convolutions,
            fold_scales,
            fold_norms,
            merge_duplicates,
            lower_pools,
            lower_elementwise,
            fold_input_scales,
        ],
    ),
    Stage(
        "quantize",
        _uses_int8,
        [
            fold_wide_stems,
            split_depthwise_taps,
            fuse_integer_epilogues,
            quantize,
            gather_quantization,
            lower_quantized,
        ],
    ),
    Stage(
        "place",
        _has_shapes,
        [sum_in_float32, fold_pixels, transpose_by_products, tile_attention, fuse_epilogues, place],
    ),
    Stage(
        "expand",
        _has_shapes,
        [
            lower_norms,
            lower_attention,
            lower_softmax,
            lower_powers,
            lower_reductions,
            lower_resizes,
            fuse_expansions,
            split_phases,
        ],
    ),
    Stage(
        "finish",
        _has_shapes,
        [
            choose_precision,
            narrow_rings,
            fuse_elementwise,
            fold_stems,
            merge_duplicates,
            decompose_conv3d,
            place_conversions,
            check_overflow,
        ],
    ),
]
