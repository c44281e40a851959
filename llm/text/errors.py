"""The refusals that several tokenizers and the chat template share."""

from ptxgen import UsageError


def missing(package: str) -> UsageError:
    return UsageError(f"running a model needs {package}, which comes with ptxgen's `models` extra.")


def unspellable(character: str) -> UsageError:
    return UsageError(
        f"the model's vocabulary cannot spell {character!r} (U+{ord(character):04X}). "
        "Take it out of the prompt."
    )
