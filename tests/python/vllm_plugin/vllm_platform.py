"""Without a GPU, importing this makes vLLM take the CPU for an H100, and so build the layers that it would there."""

import os
import sys
from unittest import mock

import pytest
import torch
from vllm import platforms

needs_all_of_vllm = pytest.mark.skipif(
    not os.environ.get("HOTGEMM_TEST_VLLM_ENGINE"),
    reason="set HOTGEMM_TEST_VLLM_ENGINE=1 where all of vLLM is installed",
)


class TwinPlatform(platforms.Platform):
    _enum = platforms.PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return platforms.interface.DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100"

    @classmethod
    def device_count(cls):
        return 2

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def import_kernels(cls):
        """They need a driver."""


if not torch.cuda.is_available():
    platforms.current_platform = TwinPlatform()
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    # Importing these needs a GPU or torchvision.
    for name in (
        "vllm.vllm_flash_attn",
        "vllm.model_executor.layers.mamba.ops.ssd_combined",
        "transformers.models.qwen2_vl.image_processing_qwen2_vl",
        "transformers.models.qwen3_vl.video_processing_qwen3_vl",
    ):
        sys.modules[name] = mock.MagicMock()
    # The layers and the compiler's passes look these up when they are built. The tests call none of them.
    for name in (
        "dynamic_per_token_scaled_fp8_quant",
        "dynamic_scaled_fp8_quant",
        "fused_add_rms_norm",
        "fused_add_rms_norm_static_fp8_quant",
        "fused_qk_norm_rope",
        "gelu_tanh_and_mul",
        "per_token_group_fp8_quant",
        "rms_norm_dynamic_per_token_quant",
        "rms_norm_per_block_quant",
        "rms_norm_static_fp8_quant",
        "rotary_embedding",
        "silu_and_mul",
        "silu_and_mul_per_block_quant",
        "silu_and_mul_quant",
        "static_scaled_fp8_quant",
    ):
        torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor x) -> ()")
    for name in (
        "scaled_mm_supports_fp8",
        "scaled_mm_supports_block_fp8",
        "scaled_mm_supports_fp4",
        "group_gemm_supported",
    ):
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability, name=name: "fp4" not in name)
