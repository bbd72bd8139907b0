"""A stand-in for `torch_tensorrt.runtime`, whose switches trtcore's runtime does not need."""

from trtcore.compat._rules import stand_ins

__all__ = ["get_cudagraphs_mode", "get_whole_cudagraphs_mode"]
__getattr__ = stand_ins("runtime.")


def get_cudagraphs_mode() -> bool:
    """Returns True, since calls replay CUDA graphs by default."""
    return True


get_whole_cudagraphs_mode = get_cudagraphs_mode
