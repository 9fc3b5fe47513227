"""Turn a path, URL or Hugging Face id into a local file."""

import hashlib
import os
import re
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import torch
from filelock import FileLock
from tqdm import tqdm

from swin_mm.errors import UserError, require_access
from swin_mm.files import atomic_write
from swin_mm.weights.unpickle import file_kind

TIMEOUT = 30  # seconds of silence from the server
HUB_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = {".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar", ".safetensors", ".onnx", ".py"}
# The start of the file's SHA-256, as torch and OpenMMLab write it. A date is eight hex digits too.
_CHECKSUM = re.compile(r"-(?!20\d\d[01]\d[0-3]\d)([0-9a-f]{8,64})\.\w+$")


def fetch(source: str | os.PathLike[str]) -> Path:
    """The file that `source` names, downloaded first unless it is local or cached."""
    text = os.fspath(source)
    if text.startswith(("http://", "https://")):
        return _from_url(text)
    if text.startswith("hf://"):
        return _from_hub(text.removeprefix("hf://"))
    path = Path(text).expanduser()
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        return _from_folder(path)
    require_access(path)
    local = not isinstance(source, str) or path.suffix in _SUFFIXES or os.path.exists(path.parent)
    if not local and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text):  # a mistyped path is not sent out
        return _from_hub(text)
    raise UserError(
        f"{text} does not exist. Give a checkpoint's path, its URL, or hf://owner/name."
    )


def cache_path(url: str) -> Path:
    """Where `url` is kept. Names such as best.pth recur, so those with no checksum get a folder."""
    name = re.sub(r"[^\w.-]|^\.*$", "_", urlsplit(url).path.rpartition("/")[2])
    folder = Path(torch.hub.get_dir(), "checkpoints")
    if not _CHECKSUM.search(name):
        folder /= hashlib.sha256(url.encode()).hexdigest()[:12]
    return folder / name


def _from_folder(folder: Path) -> Path:
    for name in HUB_FILES:
        if (folder / name).is_file():
            return folder / name
    held = ", ".join(sorted(path.name for path in folder.glob("*.pth"))[:5])
    raise UserError(
        f"{folder} is a folder. Name a checkpoint file" + (f" in it: {held}." if held else ".")
    )


def _from_url(url: str) -> Path:
    try:
        host, target = urlsplit(url).hostname, cache_path(url)
    except ValueError as error:
        raise UserError(
            f"{url} is not a valid address ({error}). Correct it, or give a file's path."
        ) from error
    if host == "drive.google.com":
        raise UserError(
            f"These weights are on Google Drive, which serves them only to a browser: {url}\n"
            "Download the file there and pass `--weights FILE`, or pass `--weights none` to start "
            "from random weights. In a config, set the backbone's init_cfg.checkpoint to the "
            "file, or its init_cfg to None."
        )
    try:
        if not target.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{target}.lock"):  # one process downloads, and the others wait
                if not target.is_file():
                    _download(url, target)
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(
            f"Could not download {url} ({error}).\nGet the file by hand and save it as {target}"
        ) from error
    return target


def _download(url: str, target: Path) -> None:
    """Name `target` only once it is whole. torch.hub would keep a file that is cut short."""
    request, digest = Request(url, headers={"User-Agent": "swin_mm"}), hashlib.sha256()
    with urlopen(request, timeout=TIMEOUT) as response, atomic_write(target, sync=True) as file:
        size = response.length
        with tqdm(desc=target.name[:40], total=size, unit="B", unit_scale=True) as bar:
            while chunk := response.read(1 << 20):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
        file.flush()
        if size is not None and file.tell() != size:
            raise ValueError(f"the connection closed after {file.tell():,} of {size:,} bytes")
        if file_kind(Path(file.name)) is None:
            raise ValueError(
                "the server sent something other than a checkpoint, perhaps a web page"
            )
        found, checksum = digest.hexdigest(), _CHECKSUM.search(target.name)
        if checksum and not found.startswith(checksum[1]):
            raise ValueError(f"its checksum starts {found[:8]}, and its name says {checksum[1]}")


def _from_hub(address: str) -> Path:
    """`address` is owner/name[@revision][/file]. A cached file needs no network."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    match = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+))?", address)
    if not match:
        raise UserError(
            f"hf://{address} is not a Hugging Face id. Write hf://owner/name[@revision][/file]."
        )
    repo, revision, file = match.groups()
    names = (file,) if file else HUB_FILES

    def download(name: str) -> str | None:
        try:
            return hf_hub_download(repo, name, revision=revision)
        except errors.RemoteEntryNotFoundError:
            return None

    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(cached)
        if not file:
            download("config.json")  # transformers keeps the class names here
        for name in names:
            if path := download(name):
                return Path(path)
        reason = f"it holds no {' or '.join(names)}"
    except errors.GatedRepoError:
        reason = "it is gated: ask for access on its page, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        reason = "there is no such repository, or it is private and needs `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}"
    except Exception as error:  # the hub client passes on the errors of its HTTP library
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = str(cause or error).strip().partition("\n")[0]
        if is_offline_mode():
            reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
    raise UserError(
        f"Could not download {repo} from the Hugging Face hub ({reason}).\n"
        f"Put that right, or get {names[0]} from https://huggingface.co/{repo} by hand, save it "
        "anywhere and give its path."
    )
