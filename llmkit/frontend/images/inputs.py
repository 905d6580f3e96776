"""`ImageInput`: an image as a request gives it, and the content parts that hold one."""

from collections.abc import Mapping
from typing import Any

import msgspec

from llmkit.errors import RequestError

_IMAGE_KEYS = {"image_url": "image_url", "input_image": "image_url", "image_pil": "image_pil"}
_OTHER_MEDIA = {
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video", "video_embeds"), "video"),
    "image_embeds": "embeddings of images",
}


class ImageInput(msgspec.Struct, frozen=True):
    """An image that has not been read yet."""

    source: object  # a URL, the bytes of a file, or a PIL image
    place: str  # how errors name it, such as messages[1].content[2]
    field: str = "messages"

    def refusal(self, reason: str) -> RequestError:
        """Returns an error that names the image. `reason` continues the sentence."""
        return RequestError(f"{self.place} {reason}", self.field)

    def __repr__(self) -> str:
        return f"ImageInput({self.place})"


def read_image_part(place: str, part: Mapping[str, Any]) -> ImageInput | None:
    """Returns the image in a part of a message, if any. Audio and video are refused."""
    # As in vLLM, a part that has no type is known by its key.
    kind = part.get("type") or next((k for k in part if k in _IMAGE_KEYS | _OTHER_MEDIA), None)
    if not isinstance(kind, str):
        return None
    refuse_other_media(kind, place, "messages")
    if not (key := _IMAGE_KEYS.get(kind)):
        return None
    source = part.get(key)
    return ImageInput(source.get("url") if isinstance(source, Mapping) else source, place)


def refuse_other_media(kind: str, place: str, field: str) -> None:
    if media := _OTHER_MEDIA.get(kind):
        raise RequestError(f"{place} is of type {kind!r}, but llmkit takes no {media}.", field)
