"""What differs between devices, by name. Planners read `p.capabilities` and `p.stock`, never a device's type."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Capabilities:
    """What the compiler and the device can run. A driver declares it. The defaults are a GPU's."""

    concurrent_programs: bool = True  # a program that spins may see another program's store
    gluon: bool = True
    inline_asm: bool = True  # such as PTX
    masked_float64_dot: bool = False  # Triton 3.6 cannot compile a float64 `tl.dot` that depends on a bool mask


GPU_CAPABILITIES = Capabilities()
CPU_CAPABILITIES = Capabilities(concurrent_programs=False, gluon=False, inline_asm=False, masked_float64_dot=True)


@dataclass(frozen=True)
class StockConventions:
    """How PyTorch's own kernels behave on a device, which ours must match. A vendor declares it.

    The defaults are CUDA's. Name a flag for what stock does, and set it below for the devices that differ.
    """

    # Which calls are valid
    has_gpu_limits: bool = True  # rejects sizes, ranks, alignments and dtypes that its GPU kernels cannot take
    has_dnn_library: bool = True  # convolution and batch norm may go to cuDNN or MIOpen
    needs_unit_strides: bool = False  # of `flash_attention_for_cpu`'s heads, and of `embedding_bag`'s indices
    mixed_norm_dtypes: bool = False  # layer and group norm take float32 parameters with a 16-bit input
    softmax_half_to_float: bool = True
    scatter_reduces_bool: bool = False  # with prod, amax and amin, as well as with sum

    # Layouts and shapes of results
    keeps_channels_last: bool = False  # in roll, padding, unpooling, dropout's gradient and the norms
    copies_unlike_indices: bool = True  # `index` makes its indices contiguous if their strides differ
    transposes_nonzero_static: bool = True
    unique_fills_every_result: bool = False  # with `dim`, the inverse and counts even if they were not asked for
    full_aminmax_drops_dims: bool = True  # without `dim`, it ignores `keepdim`
    fills_log_sigmoid_buffer: bool = False
    saves_eval_statistics: bool = True  # `native_batch_norm` returns a mean and an rstd outside training too
    attention_seed_on_host: bool = True  # efficient attention's seed and offset
    pads_attention_lse: bool = True  # efficient attention's logsumexp, to a multiple of 32 queries
    packs_varlen_lse: bool = True  # flash attention's logsumexp for packed sequences is (heads, tokens)
    flash_seed_is_scalar: bool = False  # flash attention's seed and offset are two int64 scalars
    pads_grouped_mm_rows: bool = True  # to a multiple of 16 bytes
    packs_int4_for_mma: bool = True  # `_convert_weight_to_int4pack` gives the layout of ops/matmul/skinny/formats.py
    conv_nhwc_variable: str | None = None  # if given, convolution returns channels-last only while this variable is 1

    # Values
    widens_halves: bool = True  # norms' statistics, clamp's bounds and fractional pooling's samples are float32
    integer_linspace_in_double: bool = False
    isin_promotes_scalar: bool = True  # as a vector, however few the test elements are
    mode_returns_last_index: bool = False  # among equal values, as our kernel does
    upsample_ignores_scale_of_kept_size: bool = False  # linear upsampling copies a dim whose size stays
    upsample_copies_kept_shape: bool = True  # so a NaN or infinity does not reach taps of weight 0
    padded_channels_last_pool_differs: bool = True  # average pooling's gradient, from the contiguous kernel's
    addmm_gelu_is_tanh: bool = True
    empty_1d_nll_mean_is_zero: bool = True  # and not NaN


CUDA_STOCK = StockConventions()
ROCM_STOCK = replace(
    CUDA_STOCK,
    pads_attention_lse=False,
    packs_varlen_lse=False,
    flash_seed_is_scalar=True,
    pads_grouped_mm_rows=False,
    packs_int4_for_mma=False,
    conv_nhwc_variable="PYTORCH_MIOPEN_SUGGEST_NHWC",
)
CPU_STOCK = StockConventions(
    has_gpu_limits=False,
    has_dnn_library=False,
    needs_unit_strides=True,
    mixed_norm_dtypes=True,
    softmax_half_to_float=False,
    scatter_reduces_bool=True,
    keeps_channels_last=True,
    copies_unlike_indices=False,
    transposes_nonzero_static=False,
    unique_fills_every_result=True,
    full_aminmax_drops_dims=False,
    fills_log_sigmoid_buffer=True,
    saves_eval_statistics=False,
    attention_seed_on_host=False,
    widens_halves=False,
    integer_linspace_in_double=True,
    isin_promotes_scalar=False,
    mode_returns_last_index=True,
    upsample_ignores_scale_of_kept_size=True,
    upsample_copies_kept_shape=False,
    padded_channels_last_pool_differs=False,
    addmm_gelu_is_tanh=False,
    empty_1d_nll_mean_is_zero=False,
)
