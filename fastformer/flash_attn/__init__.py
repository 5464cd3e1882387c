"""flash-attn 2's functions on fastformer's kernels. `install()` answers `import flash_attn`."""

from fastformer.flash_attn import bert_padding, flash_attn_interface, standing_in
from fastformer.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # of the flash-attn whose arguments and results these are
__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]


def install() -> bool:
    """Make `import flash_attn` give this package's names, unless the real one can run here.

    It lasts for this process, and writes nothing to disk. Returns whether it stands in.
    """
    names = {name: globals()[name] for name in ("__version__", *__all__) if name != "install"}
    return standing_in.stand_in(names)
