"""Python, and the packages that this one needs or can use."""

import importlib
import platform
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from speed_strategy.doctor.finding import FAIL, NOTE, OK, Finding, reason

_ALWAYS_SHOWN = ("torch", "lightning")
_OTHER_EXTRAS = ("test", "lint", "cuda")
_MODULES = {"mosaicml": "composer"}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> Iterator[Finding]:
    yield Finding(OK, "Python", f"{platform.python_version()} on {platform.platform()}")
    if (version := installed_version("speed-strategy")) is None:
        yield Finding(FAIL, "speed-strategy", "imported from a folder, but not installed", "pip install .")
        return
    yield Finding(OK, "speed-strategy", version)
    for requirement in _requirements():
        if _applies(requirement):
            finding = _version(requirement, FAIL, f'pip install "{requirement.name}{requirement.specifier}"')
            if finding.status != OK or requirement.name in _ALWAYS_SHOWN:
                yield finding


def extras() -> Iterator[Finding]:
    if installed_version("speed-strategy") is None:
        return
    for extra in metadata.metadata("speed-strategy").get_all("Provides-Extra") or ():
        for requirement in () if extra.startswith(_OTHER_EXTRAS) else _requirements():
            if _applies(requirement, extra) and not _applies(requirement) and requirement.name != "speed-strategy":
                yield _optional(requirement, extra)


def _requirements() -> list[Requirement]:
    return [Requirement(line) for line in metadata.requires("speed-strategy") or ()]


def _applies(requirement: Requirement, extra: str = "") -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _version(requirement: Requirement, otherwise: str, fix: str) -> Finding:
    if (version := installed_version(requirement.name)) is None:
        return Finding(otherwise, requirement.name, "not installed", fix)
    if not requirement.specifier.contains(version, prereleases=True):
        return Finding(otherwise, requirement.name, f"{version}, but {requirement.specifier} is needed", fix)
    return Finding(OK, requirement.name, version)


def _optional(requirement: Requirement, extra: str) -> Finding:
    fix = f'if you need it, pip install "speed-strategy[{extra}]"'
    finding = _version(requirement, NOTE, fix + (", which holds torch at 2.7" if extra == "composer" else ""))
    if finding.status == OK:
        try:
            importlib.import_module(_MODULES.get(requirement.name, requirement.name.replace("-", "_")))
        except Exception as error:
            detail = f"{finding.detail} is installed, but importing it fails with {reason(error)}"
            return Finding(FAIL, requirement.name, detail, "run `pip check`, and reinstall what it or the error names")
    return finding
