"""Makes an image's crops with transformers' image processor for the model."""

import importlib
from typing import Any

import numpy as np
from PIL import Image

from llmkit.checkpoint.vision_spec import VisionKind, VisionSpec
from llmkit.engine.crops import Crop
from llmkit.frontend.images.messages import ProcessedImage

_CLASSES = {
    "idefics3": ("idefics3", "Idefics3"),
    "gemma3": ("gemma3", "Gemma3"),
    "qwen3_vl": ("qwen2_vl", "Qwen2VL"),
    "gemma4": ("gemma4", "Gemma4"),
}
_KEEP_BYTES = {"do_rescale": False, "do_normalize": False}  # the worker does both


def processor_class(kind: VisionKind) -> Any:
    """Returns the class that uses Pillow. The default one needs torchvision."""
    package, stem = _CLASSES[kind]
    module = f"transformers.models.{package}.image_processing_pil_{package}"
    return getattr(importlib.import_module(module), f"{stem}ImageProcessorPil")


class Resizer:
    """A model's image processor, with its output turned back into pixels."""

    def __init__(self, vision: VisionSpec, settings: dict[str, Any]) -> None:
        self._vision = vision
        self._processor = processor_class(vision.kind)(**settings | _KEEP_BYTES)

    def least_tokens(self, width: int, height: int) -> int:
        """A lower bound on an image's tokens, whichever way its EXIF tag turns it."""
        vision = self._vision
        if vision.kind == "gemma3":
            return vision.most_tokens
        if vision.kind == "gemma4":  # rounding each side down keeps over a quarter of the area
            return int(self._processor.max_soft_tokens) // 4
        count = self._processor.get_number_of_image_patches(height, width, {})
        if vision.kind == "idefics3":  # the numbers of crops, rows and columns
            return max(int(count[0]), 1) * vision.most_tokens
        return int(count) // vision.merge**2

    def resize(self, image: Image.Image) -> ProcessedImage:
        match self._vision.kind:
            case "idefics3":
                output = self._processor([[image]], do_pad=False, return_row_col_info=True)
                return ProcessedImage(self._crops(output["pixel_values"][0]), output["cols"][0][0])
            case "gemma3":
                return ProcessedImage(self._crops(self._processor([image])["pixel_values"]))
            case "qwen3_vl":
                return ProcessedImage(self._crops([self._join_qwen_patches(image)]))
            case "gemma4":
                return ProcessedImage(self._crops([self._join_gemma4_patches(image)]))

    def _crops(self, arrays: Any) -> tuple[Crop, ...]:
        """Each array has its channels first. Pixels past the last whole patch are never read."""
        crops, side = [], self._vision.patch_size
        for array in arrays:
            height, width = (size - size % side for size in array.shape[1:])
            pixels = np.asarray(array[:, :height, :width], np.uint8).transpose(1, 2, 0)
            crops.append(Crop.of(height, width, pixels.tobytes()))
        return tuple(crops)

    def _join_qwen_patches(self, image: Image.Image) -> Any:
        output = self._processor([image], temporal_patch_size=1)
        _, rows, columns = output["image_grid_thw"][0]
        side, merge = self._vision.patch_size, self._vision.merge
        shape = (rows // merge, columns // merge, merge, merge, 3, side, side)
        patches = output["pixel_values"].astype(np.uint8).reshape(shape)
        return patches.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, columns * side)

    def _join_gemma4_patches(self, image: Image.Image) -> Any:
        output, side = self._processor([image]), self._vision.patch_size
        columns, rows = output["image_position_ids"][0].max(axis=0) + 1
        patches = output["pixel_values"][0][: rows * columns].reshape(rows, columns, side, side, 3)
        return patches.transpose(4, 0, 2, 1, 3).reshape(3, rows * side, columns * side)
