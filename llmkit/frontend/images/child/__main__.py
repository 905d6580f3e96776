"""Answers tasks on the socket that is its standard input, until the host closes it."""

import contextlib
import socket
import sys
from typing import cast

from llmkit.checkpoint.vision_spec import VisionKind
from llmkit.engine.wire import MessageDecoder, frame, receive_frame
from llmkit.frontend.images.child.decode import UnusableImageError, open_image, to_rgb
from llmkit.frontend.images.child.resize import Resizer, processor_class
from llmkit.frontend.images.messages import Accepted, Refused, Result, Task, TooManyTokens
from llmkit.util.children import limit_own_resources

_MEMORY_BYTES = 4 * 2**30


def _process(task: Task) -> Result:
    try:
        image, resizer = open_image(task.image), Resizer(task.vision, task.settings)
        if (tokens := resizer.least_tokens(*image.size)) > task.most_tokens:
            return TooManyTokens(tokens)
        return resizer.resize(to_rgb(image))
    except UnusableImageError as error:
        return Refused(str(error))
    except MemoryError:
        return Refused("takes too much memory to decode. Scale it down.")
    except Exception as error:  # decoders and processors raise many kinds
        return Refused(f"cannot be processed: {' '.join(str(error).split())[:200].rstrip('.')}.")


def _serve(host: socket.socket) -> None:
    decode = MessageDecoder[Task](Task)
    while True:
        task = decode(receive_frame(host))
        host.sendall(frame(Accepted()))
        host.sendall(frame(_process(task)))
        del task  # an idle process would otherwise keep the image


if __name__ == "__main__":
    limit_own_resources(_MEMORY_BYTES)
    # transformers imports these if it finds them, which takes seconds and is of no use here.
    sys.modules.update(dict.fromkeys(("torch", "torchvision")))  # type: ignore[arg-type]
    processor_class(cast(VisionKind, sys.argv[1]))
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=sys.stdin.fileno()))
