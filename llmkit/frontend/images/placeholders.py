"""The tokens that stand for an image in a prompt, as each family's processor writes them."""

from collections.abc import Sequence

from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.errors import RequestError
from llmkit.frontend.chat.template import ImageSyntax
from llmkit.frontend.images.messages import ProcessedImage
from llmkit.frontend.tokenization.tokenizer import Tokenizer

_AROUND = {
    "idefics3": ("<fake_token_around_image>", "<fake_token_around_image>"),
    "gemma3": ("<start_of_image>", "<end_of_image>"),
    "qwen3_vl": ("<|vision_start|>", "<|vision_end|>"),
    "gemma4": ("<|image>", "<image|>"),
}


class Placeholders:
    """Replaces the one token that a prompt has for each image with all of the image's tokens."""

    def __init__(self, vision: VisionSpec, tokenizer: Tokenizer) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        added = tokenizer.added_ids
        self._begin, self._end = _AROUND[vision.kind]
        self._image = next((text for text, id_ in added.items() if id_ == vision.image_token), "")
        self.is_usable = {self._image, self._begin, self._end} <= added.keys()
        self._token = token = self._begin if vision.kind == "gemma3" else self._image
        marker = self._begin + token + self._end if vision.kind == "qwen3_vl" else token
        self.syntax = ImageSyntax(token, marker, (token, self._image))

    def check_count(self, prompt: str, images: int) -> None:
        if (count := prompt.count(self._token)) != images:
            raise self._wrong_count(count, images)

    def expand_text(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        first, *rest = prompt.split(self._token)
        pairs = zip(images, rest, strict=True)
        return first + "".join(self._expansion(image) + text for image, text in pairs)

    def expand_ids(self, prompt: list[int], images: Sequence[ProcessedImage]) -> list[int]:
        """A prompt that a processor has already expanded is left as it is."""
        vision, token = self._vision, self._tokenizer.added_ids[self._token]
        if prompt.count(vision.image_token) == sum(each.count_tokens(vision) for each in images):
            return prompt
        if (count := prompt.count(token)) != len(images):
            raise self._wrong_count(count, len(images))
        runs = (self._encode(self._expansion(image)) for image in images)
        return [new for id_ in prompt for new in (next(runs) if id_ == token else (id_,))]

    def margins(self, image: ProcessedImage) -> tuple[int, int]:
        """The numbers of an image's tokens before its first crop and after its last."""
        ids = self._encode(self.syntax.marker.replace(self._token, self._expansion(image)))
        return ids.index(self._vision.image_token), ids[::-1].index(self._vision.image_token)

    def _expansion(self, image: ProcessedImage) -> str:
        begin, end = self._begin, self._end
        run = self._image * (image.count_tokens(self._vision) // len(image.crops))
        parts = len(image.crops) - 1  # the crops besides the one of the whole image
        match self._vision.kind:
            case "idefics3":
                columns = range(1, image.columns + 1)
                rows = [
                    "".join(f"{begin}<row_{row}_col_{column}>{run}" for column in columns) + "\n"
                    for row in range(1, parts // (image.columns or 1) + 1)
                ]
                return "".join(rows) + "\n" * bool(rows) + f"{begin}<global-img>{run}{end}"
            case "gemma3":
                one = f"\n\n{begin}{run}{end}\n\n"
                if not parts:
                    return one
                return (
                    f"Here is the original image {one} and here are some crops to help you see "
                    f"better {' '.join([one] * parts)}"
                )
            case "qwen3_vl":
                return run
            case "gemma4":
                return begin + run + end

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _wrong_count(self, count: int, images: int) -> RequestError:
        return RequestError(
            f"prompt must have {self.syntax.marker} once for each image. "
            f"That makes {images}, not {count}.",
            "prompt",
        )
