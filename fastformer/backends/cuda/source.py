"""A variant as one self-contained text, which is both what is compiled and its key in the cache."""

import ctypes
import re
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

from fastformer.backends.cuda.variant import Variant

CSRC = Path(str(resources.files("fastformer.csrc"))).resolve()
_KERNELS = CSRC / "cuda"
_INCLUDE = re.compile(r'#include "(.+?)"')

_CARD_ENTRY = """
#define FF_OFFSET(member) __INTADDR__(&static_cast<EntryParams*>(nullptr)->member)
extern "C" __global__ void __launch_bounds__({threads}, {min_blocks})
{name}(const EntryParams params) {{ ff::{instantiation}(params); }}
"""
_EMULATOR_ENTRY = """
#define FF_OFFSET(member) __builtin_offsetof(EntryParams, member)
extern "C" __attribute__((visibility("default"))) void ff_entry(const void* params) {{
  ff::{instantiation}(*static_cast<const EntryParams*>(params));
}}
"""


def for_card(variant: Variant) -> str:
    return _program(variant, _CARD_ENTRY, "", {})


def for_emulator(variant: Variant) -> str:
    """The same for every architecture: the emulator is told that at each launch."""
    substitutes = {
        _KERNELS / f"common/{name}.cuh": CSRC / f"emulator/{name}.h" for name in ("ptx", "half2")
    }
    return _program(variant, _EMULATOR_ENTRY, '#include "../emulator/cuda.h"', substitutes)


def amalgamate(text: str, substitutes: Mapping[Path, Path] | None = None) -> str:
    """`text` with its quoted includes in place, each file once.

    An include is looked for beside the file that names it and then under csrc/cuda. Preprocessor
    conditions around it are not heeded.
    """
    seen = set()

    def expand(text: str, folder: Path, label: str) -> Iterator[str]:
        yield f'#line 1 "{label}"'
        for number, line in enumerate(text.splitlines(), 1):
            if not (include := _INCLUDE.match(line)):
                yield "" if line == "#pragma once" else line
                continue
            beside = folder / include[1]
            path = (beside if beside.exists() else _KERNELS / include[1]).resolve()
            path = (substitutes or {}).get(path, path)
            if path not in seen:
                seen.add(path)
                # No label is absolute, so that a cache can be filled on one machine for another.
                name = path.relative_to(CSRC).as_posix() if CSRC in path.parents else path.name
                yield from expand(path.read_text(encoding="utf-8"), path.parent, name)
            yield f'#line {number + 1} "{label}"'

    return "\n".join(expand(text, _KERNELS, "entry")) + "\n"


def _program(variant: Variant, entry: str, prologue: str, substitutes: Mapping[Path, Path]) -> str:
    lines = [
        f"#define FF_SHARED_BYTES {variant.shared_bytes}",
        prologue,
        '#include "common/base.cuh"',
        f'#include "{variant.source}"',
        f"namespace ff {{\n{variant.definitions}\n}}",
        "using namespace ff;",
        f"using EntryParams = decltype(params_of(&ff::{variant.instantiation}));",
        entry.format_map(vars(variant)),
        f"static_assert(sizeof(EntryParams) == {ctypes.sizeof(variant.params)}, "
        '"the parameters have another size in Python");',
        *_layout_assertions(variant.params, "", 0),
    ]
    return amalgamate("\n".join(lines), substitutes)


def _layout_assertions(struct: type[ctypes.Structure], prefix: str, start: int) -> Iterator[str]:
    for name, kind, *_ in struct._fields_:
        member, offset = prefix + name, start + getattr(struct, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from _layout_assertions(kind, f"{member}.", offset)
            continue
        kind_of_member = f"decltype(EntryParams::{member})"
        yield (
            f"static_assert(FF_OFFSET({member}) == {offset}"
            f" && sizeof({kind_of_member}) == {ctypes.sizeof(kind)}"
            f" && kSame<{kind_of_member}, float> == {str(kind is ctypes.c_float).lower()},"
            f' "{member} has another place or type in Python");'
        )
