from .columns.dataset import build_table_dataset as build_table_dataset
from .columns.options import TableOptions as TableOptions
from .data.grades import find_nearest_grade as find_nearest_grade
from .data.options import (
    FileOptions as FileOptions,
    LabelOptions as LabelOptions,
    Options as Options,
    RecipeString as RecipeString,
    SubmissionOptions as SubmissionOptions,
)
from .data.pool import (
    CONTINUOUS_TASKS as CONTINUOUS_TASKS,
    Array as Array,
    MetricRequirements as MetricRequirements,
    Task as Task,
)
from .data.relations import select_rows as select_rows
from .data.targets import (
    TrainingTargets as TrainingTargets,
    compute_losses as compute_losses,
    get_output_activation as get_output_activation,
)
from .data.training_loss import TrainingLoss as TrainingLoss
from .io.dataset import InferenceInputs as InferenceInputs, Inspection as Inspection
from .io.embeddings.pool_loader import load_embedding_pool as load_embedding_pool
from .io.file_loader import inspect_files as inspect_files
from .io.pool_loader import require_valid_dataset as require_valid_dataset
from .io.writers import to_pool_shape as to_pool_shape
from .probing.calibration import (
    apply_inverse_link as apply_inverse_link,
    compute_constant_outputs as compute_constant_outputs,
    compute_loss_curvature as compute_loss_curvature,
    fit_logit_scale as fit_logit_scale,
)
from .probing.cka import LinearCka as LinearCka
from .probing.device_embeddings import DeviceEmbeddings as DeviceEmbeddings
from .probing.linear_kernel import LinearKernel as LinearKernel
from .probing.probe import HeadParameters as HeadParameters, as_predictions as as_predictions
from .recipe.backbone_list import BackboneList as BackboneList
from .recipe.validation import validate_document as validate_document
from .recipe.yaml_document import RecipeDocument as RecipeDocument
from .runtime.compilation import get_cpu_compiler_options as get_cpu_compiler_options
from .runtime.device import get_requested_gpu_index as get_requested_gpu_index, is_cpu_device as is_cpu_device
from .runtime.threads import map_in_threads as map_in_threads, map_row_chunks as map_row_chunks
from .scoring.backend import (
    make_candidate_batches as make_candidate_batches,
    should_use_numpy as should_use_numpy,
)
from .scoring.callable_metric import make_function_metric as make_function_metric
from .scoring.jax_batches import CandidateBatches as CandidateBatches, choose_batch_width as choose_batch_width
from .scoring.jit_sweep import JitSweep as JitSweep
from .scoring.metric import get_metric_groups as get_metric_groups
from .scoring.screening import ScreenedSweep as ScreenedSweep
from .scoring.sweep import (
    BatchSweep as BatchSweep,
    DeviceKernel as DeviceKernel,
    RowSummary as RowSummary,
    broadcast_sample_weights as broadcast_sample_weights,
    compute_candidate_means as compute_candidate_means,
    estimate_normalized_gain as estimate_normalized_gain,
    find_centering_offset as find_centering_offset,
)
from .scoring.transforms import (
    LazyTransformedArrays as LazyTransformedArrays,
    clip_probabilities as clip_probabilities,
    compute_weighted_sum as compute_weighted_sum,
    from_logits as from_logits,
    to_logits as to_logits,
)
from .search.blend_batch import make_blend_batch_step as make_blend_batch_step
from .search.blend_step import (
    BlendState as BlendState,
    BlendStep as BlendStep,
    find_best_candidate as find_best_candidate,
)
from .search.budget import Budget as Budget
from .search.convex_blend import can_fit_convex_blend as can_fit_convex_blend, fit_convex_blends as fit_convex_blends
from .search.ensemble import TiedCandidate as TiedCandidate
from .search.greedy import (
    SCORE_RELATIVE_TOLERANCE as SCORE_RELATIVE_TOLERANCE,
    BatchSearchStep as BatchSearchStep,
    SearchStep as SearchStep,
    record_step as record_step,
    run_greedy_batch as run_greedy_batch,
    run_greedy_selection as run_greedy_selection,
)
from .search.strategy import StackingOptions as StackingOptions
from .utils.extras import require_extra as require_extra
from .utils.hashing import (
    hash_array as hash_array,
    hash_class_source as hash_class_source,
    hash_file as hash_file,
    hash_json as hash_json,
)
from .utils.identity_cache import IdentityCache as IdentityCache
from .utils.messages import summarize_error as summarize_error
from .vision.base import (
    CAFFE_MEAN as CAFFE_MEAN,
    IMAGENET_MEAN as IMAGENET_MEAN,
    IMAGENET_STD as IMAGENET_STD,
    Aspect as Aspect,
    Modality as Modality,
    Model as Model,
    Pooling as Pooling,
    Preprocessing as Preprocessing,
    Resample as Resample,
    ResizeSpec as ResizeSpec,
    Tensor as Tensor,
)
from .vision.image_source import ImageOptions as ImageOptions
from .vision.networks.keras_backend import (
    build_without_initializers as build_without_initializers,
    iter_layers as iter_layers,
    keras as keras,
    run_in_isolated_thread as run_in_isolated_thread,
    set_weights as set_weights,
)
from .vision.networks.layer_names import (
    escape_layer_name as escape_layer_name,
    unescape_layer_name as unescape_layer_name,
)
from .vision.networks.serialization import apply_dense_layer as apply_dense_layer
from .vision.onnx_graph import (
    TOKEN_INPUTS as TOKEN_INPUTS,
    ImageFunction as ImageFunction,
    OnnxGraph as OnnxGraph,
    TextFunction as TextFunction,
    embed_by_length as embed_by_length,
)
from .vision.resizing import resize_image as resize_image
from .vision.view_grid import serialize_view_grids as serialize_view_grids
