"""The exceptions that users are meant to see."""


class DeployError(Exception):
    """Bad input or a failed check. The message says what was found, what was expected and what to do."""


class DeviceError(DeployError):
    """The GPU or its libraries failed, through no fault of the image. Later calls in this process may fail too."""


def brief(error: BaseException) -> str:
    """A library's exception as one line, to quote inside our own message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
