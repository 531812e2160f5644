"""The CUDA source that ships with the package."""

from dataclasses import dataclass
from pathlib import Path

from speed_strategy.ops.native.interface import Variant, template_arguments

# A wheel has the source inside the package. A checkout, editable installs included, has it at the top.
_CHECKOUT = Path(__file__).parents[3] / "csrc"
_PACKAGED = Path(__file__).parent / "csrc"
ROOT = _PACKAGED if _PACKAGED.is_dir() else _CHECKOUT


@dataclass(frozen=True)
class Source:
    """All that a compiler needs to build one variant of one op."""

    file_name: str
    text: str
    headers: dict[str, str]

    @classmethod
    def read(cls, name: str, variant: Variant) -> "Source":
        text = (ROOT / "cuda" / f"{name}.cu").read_text("utf-8")
        headers = sorted([*ROOT.glob("common/*.h"), *ROOT.glob("cuda/*.h")])
        return cls(
            f"{name}.cu",
            f"#define SPEED_VARIANT {', '.join(template_arguments(variant))}\n#line 1\n{text}",
            {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in headers},
        )
