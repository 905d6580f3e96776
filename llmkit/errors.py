"""Every error that llmkit raises on purpose. A message is one line: the cause, then the remedy."""


class LLMKitError(Exception):
    """The base class of all llmkit's errors."""


class ConfigError(LLMKitError, ValueError):
    """An option has a value that cannot work."""


class ModelError(LLMKitError):
    """A model is missing, damaged or unsupported."""


class DumpError(LLMKitError):
    """A dump or a log cannot be read, or cannot be replayed."""


class RequestError(LLMKitError, ValueError):
    """A request was refused on arrival. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """A prompt leaves no room for output. Agents shorten their history when they see this."""

    def __init__(self, message: str, param: str, tokens: int = 0, most: int = 0) -> None:
        super().__init__(message, param)
        self.tokens = tokens  # a lower bound, if the prompt was too long to be worth counting
        self.most = most

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.param, self.tokens, self.most)


class EngineError(LLMKitError):
    """The engine could not start, or could not finish a request."""

    def __init__(self, message: str, incident_id: str | None = None) -> None:
        super().__init__(message)
        self.incident_id = incident_id  # the incident that caused this error, if any


class UnavailableError(EngineError):
    """The engine cannot serve a request now, and the same request may succeed later."""


class EngineStoppedError(UnavailableError):
    """The engine has given up. The message is for its operator, and may name files and pids."""
