"""Adds this backend's name to the closed list that Hugging Face's accelerate keeps."""

from importlib import import_module

_NAME = "NPUFUSE"


def register_with_accelerate() -> None:
    """Lets `TrainingArguments(torch_compile_backend="npufuse")` and `Accelerator(dynamo_backend="npufuse")` work.

    Accelerate looks a backend up in an enum of its own, and rejects any other name before torch is asked.
    """
    backends = import_module("accelerate.utils").DynamoBackend
    if _NAME not in backends.__members__:
        member = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member
        backends._member_names_.append(_NAME)
