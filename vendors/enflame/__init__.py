"""Enflame's GCUs."""

from flag_gems.runtime.vendor import Limits, Vendor

_UNUSED_ON_GCU300 = """
    _amp_foreach_non_finite_check_and_unscale_ _fused_adam_ _masked_scale _prelu_kernel_backward
    _upsample_bilinear2d_aa _upsample_nearest_exact2d_backward acosh acosh_ adaptive_max_pool3d_backward addcdiv_
    addcmul_ addmm addmm_ amin asin asin_ baddbmm_out bitwise_right_shift_ bmm bucketize_tensor cat deg2rad_
    deg2rad_out digamma erfinv erfinv_ frac frac_ gelu gelu_ gelu_backward im2col kthvalue lgamma lgamma_ log_normal_
    logical_not_ lt_scalar lt_tensor max_unpool2d mish mish_ mse_loss_backward narrow_copy nextafter_ range
    reflection_pad3d sinc sinc_ softplus_backward special_chebyshev_polynomial_v special_chebyshev_polynomial_w
    special_hermite_polynomial_h special_i0e_out special_i1_out special_shifted_chebyshev_polynomial_u threshold_
    true_divide_out
"""

VENDOR = Vendor(
    name="enflame",
    package=__name__,
    device_name="gcu",
    dispatch_key="PrivateUse1",
    archs={"gcu300": r"3(\.\d+)?", "gcu400": r"4(\.\d+)?"},
    torch_attribute="gcu",
    torch_extension="torch_gcu",
    triton_extra_name="gcu",
    support_fp64=False,
    support_int64=False,
    limits=Limits(warps=4, processors=12),
    unused_ops=("to_copy", "copy_"),
    arch_unused_ops={"gcu300": tuple(_UNUSED_ON_GCU300.split())},
)
