"""What a request's `model` names: the base model, or a LoRA adapter."""

from collections.abc import Sequence

from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.frontend.adapters import AdapterRegistry
from llmkit.protocol.common.errors import NotFoundError

_MAX_SUGGESTED = 5


class ServedModels:
    """The names that a request may use. One that omits the name gets the base model."""

    def __init__(self, names: Sequence[str], adapters: AdapterRegistry) -> None:
        self.names = names  # of the base model
        self._adapters = adapters

    def check(self, name: str | None) -> None:
        """Refuses a name that is not served. It reads no adapter."""
        if name and name not in self.names and name not in self._adapters.named:
            raise self._not_found(name)

    async def choose(self, name: str | None) -> tuple[str, Adapter | None]:
        """Returns the name that the reply carries, and the adapter that the request runs with."""
        if not name or name in self.names:
            return self.names[0], None
        if adapter := await self._adapters.find(name):
            return name, adapter
        raise self._not_found(name)

    def _not_found(self, name: str) -> NotFoundError:
        adapters = list(self._adapters.named)
        shown = ", ".join(map(repr, adapters[:_MAX_SUGGESTED]))
        more = ", ..." * (len(adapters) > _MAX_SUGGESTED)
        others = f" or an adapter ({shown}{more})" if adapters else ""
        return NotFoundError(
            f"The model {name[:200]!r} is not served here. "
            f"Use {self.names[0]!r}{others}, or add the name to --served-model-name.",
            "model",
        )
