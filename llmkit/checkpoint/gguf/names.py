"""The names of GGUF files: the parts of a split model, and a file in a hub repository."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from llmkit.errors import ModelError

# The bits that a weight of each quantized type takes in a worker's memory.
QUANTIZED_BITS = {
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q4_1": 5.0,
    "Q5_0": 5.5,
    "Q5_1": 6.0,
    "Q4_K": 4.625,
    "Q5_K": 5.625,
    "Q6_K": 6.5625,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.3125,
    "MXFP4": 4.5,  # 4.25 in the file, where a scale takes one byte
}
FLOAT_TYPES = ("F32", "F16", "BF16")
TYPE_REMEDY = "choose a file in Q4_K_M, or in any of " + ", ".join([*FLOAT_TYPES, *QUANTIZED_BITS])

_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q[0-9]\w*|B?FP?16|FP?32|MXFP4\w*))(?=[-./])", re.I)
_UNSUPPORTED_TAG = re.compile(r"(UD-)?(Q[1-3]_|IQ[1-3]_|TQ[0-9]|NVFP4).*", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)mtp-", re.IGNORECASE)


def is_gguf(path: PurePath | str) -> bool:
    return str(path).lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """All files of the model that this file is, or is a part of."""
    if not (found := _PART.search(name)):
        return [name]
    count = max(int(found[2]), 1)
    return [_PART.sub(f"-{part:05}-of-{found[2]}", name) for part in range(1, count + 1)]


def split_hub_name(name: str) -> tuple[str, str] | None:
    """Split `owner/name:TAG` or `owner/name/FILE.gguf` into the repository and the rest."""
    found = _HUB_NAME.fullmatch(name)
    return (found[1], found[2] or found[3]) if found else None


def refuse_unsupported_tag(repository: str, tag: str) -> None:
    """Refuse a type by its tag, before the download."""
    if _UNSUPPORTED_TAG.fullmatch(tag) and not is_gguf(tag):
        raise ModelError(
            f"llmkit does not support the GGUF type {tag}, which {repository}:{tag} names: "
            f"{TYPE_REMEDY}."
        )


def choose_file(repository: str, wanted: str, files: Sequence[str]) -> str | None:
    """The first part of the model that a tag or a file name selects, if there is one."""
    if is_gguf(wanted):
        return part_names(wanted)[0] if wanted in files else None
    found = [name for name in _models(files) if _tag_of(name) == _normal(wanted)]
    found = found or [name for name in _models(files) if _tag_of(name) == f"UD-{_normal(wanted)}"]
    if len(found) > 1:
        raise ModelError(
            f"{repository} has {len(found)} models with the tag {wanted} ({', '.join(found[:4])}): "
            f"name one, as in {repository}/{found[0]}."
        )
    return found[0] if found else None


def describe_choices(repository: str, files: Sequence[str]) -> str | None:
    """Tell the user how to name one of a repository's GGUF models, if it has any."""
    if not (models := _models(files)):
        return None
    tags = sorted({tag for tag in map(_tag_of, models) if tag and not _UNSUPPORTED_TAG.match(tag)})
    if not tags or repository.startswith("/"):  # a local folder has no tags
        return f"name a file, as in {repository}/{models[0]}"
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[-1]
    return f"name one of {', '.join(tags)}, as in {repository}:{example}"


def _models(files: Sequence[str]) -> list[str]:
    """The first part of each model. If one is there both whole and split, this gives the parts."""
    names = (name for name in files if is_gguf(name) and not _NOT_A_MODEL.search(name))
    models = {
        part_names(name)[0] for name in names if _tag_of(name) or "imatrix" not in name.lower()
    }
    return sorted(models - {_PART.sub("", name) for name in models if _PART.search(name)})


def _tag_of(name: str) -> str:
    return _normal(next(reversed(_TAG.findall(name)), ""))


def _normal(tag: str) -> str:
    return re.sub("^FP", "F", tag.upper())
