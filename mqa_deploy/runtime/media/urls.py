"""Sources that are addresses rather than paths."""

import base64
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mqa_deploy.core.errors import DeployError, brief


def is_web_url(source: object) -> bool:
    """Whether `source` is an address of a kind that may hold either a file or a live stream."""
    return isinstance(source, str) and bool(re.match(r"(?i)(https?|ftp|file)://", source))


def redact(source: object) -> str:
    """A source's name, without the passwords or tokens that a URL or a pipeline may hold."""
    text = re.sub(r"://\S*@", "://***@", str(source))
    text = re.sub(r"\?\S+", "?***", text)
    return re.sub(r"""(?i)([\w-]*(?:pw|pass\w*|token|key|secret))=("[^"]*"|'[^']*'|[^\s&/]+)""", r"\1=***", text)


@contextmanager
def downloaded(url: str, timeout: float) -> Iterator[Path]:
    """A temporary copy of the file at `url`."""
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if login:  # urllib does not read a password from the URL
        token = base64.b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "download")
        try:
            with urlopen(request, timeout=timeout) as response, copy.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            reason = redact(brief(error))
            raise DeployError(
                f"Could not download {redact(url)}: {reason}. Save it as a file, and give that."
            ) from None
        yield copy
