"""The exceptions that attnkit raises."""

from collections.abc import Mapping, Sequence


class AttnkitError(Exception):
    """The base of every error that attnkit raises."""


class InputError(AttnkitError, ValueError):
    """An argument is wrong. The message names it, what it was and what is needed."""


class PolicyError(AttnkitError):
    """A policy file, a knob or an environment variable is wrong."""


class KernelError(AttnkitError, RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


class CompileError(KernelError):
    """A kernel could not be built. Unless its backend was forced, the next one takes the call."""


class NoBackendError(AttnkitError):
    """No permitted backend can run the call. `rejected` maps each backend to its reasons."""

    def __init__(self, summary: str, rejected: Mapping[str, Sequence[str]]) -> None:
        super().__init__(summary, rejected)
        self.summary = summary
        self.rejected = {name: list(reasons) for name, reasons in rejected.items()}

    def __str__(self) -> str:
        lines = [f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected.items()]
        return "\n".join([self.summary, *lines])
