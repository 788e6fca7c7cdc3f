"""The unmerged adapters that the host keeps. The device gets one when a request for it runs."""

from __future__ import annotations

import hashlib
import re
import reprlib
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.checks import is_integer
from jaxserve.core.adapters import Adapter
from jaxserve.files import local_path
from jaxserve.lora.request import LoRARequest
from jaxserve.models.weights import hub, lora
from jaxserve.models.weights.adapter_layout import AdapterLayout

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or one each
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class LoRAStore:
    """Keeps the `capacity` adapters used last. Any thread may call it."""

    def __init__(self, layout: AdapterLayout | None, capacity: int, access: hub.Access) -> None:
        self._access = access
        self._layout = layout
        self._capacity = capacity
        self._kept: dict[int, Adapter] = {}  # by id, least recently used first
        # By id and path. It also finds those that only unfinished requests still hold.
        self._read: weakref.WeakValueDictionary[tuple[int, str], Adapter]
        self._read = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def for_prompts(
        self, given: LoRARequests, count: int
    ) -> list[tuple[LoRARequest | None, Adapter | None]]:
        each: Any = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count:
            raise ValueError(f"there are {count} prompts but {len(each)} entries in lora_request")
        distinct = dict.fromkeys(_checked(request) for request in each if request is not None)
        adapters = {request: self.add(request) for request in distinct}
        return [(request, adapters.get(request)) for request in each]

    def add(self, request: LoRARequest) -> Adapter:
        """Reads the adapter if need be. One that is refused changes nothing."""
        _checked(request)
        if self._layout is None:
            raise ValueError("lora_request needs an engine with enable_lora=True")
        key = request.adapter_id, request.path
        with self._lock:
            adapter = self._read.get(key)
            if adapter is None or request.load_inplace:
                adapter = self._read[key] = _read(request, self._layout, self._access)
            self._kept.pop(request.adapter_id, None)
            self._kept[request.adapter_id] = adapter
            if len(self._kept) > self._capacity:
                del self._kept[next(iter(self._kept))]
        return adapter

    def remove(self, lora_id: int) -> bool:
        """Requests that have the adapter keep it to their end."""
        if not is_integer(lora_id):
            raise ValueError(f"lora_id must be a lora_int_id; got {reprlib.repr(lora_id)}")
        with self._lock:
            for key in [key for key in self._read if key[0] == lora_id]:
                self._read.pop(key, None)
            return self._kept.pop(lora_id, None) is not None

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._kept)

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()


def _checked(request: object) -> LoRARequest:
    if not isinstance(request, LoRARequest):
        raise ValueError(f"lora_request must be a LoRARequest; got {reprlib.repr(request)}")
    return request


def _read(request: LoRARequest, layout: AdapterLayout, access: hub.Access) -> Adapter:
    try:
        folder = _folder(request.path, access)
        packed = layout.pack(lora.read_adapter(folder, layout.blueprint))
    except ValueError as error:
        raise ValueError(f"lora_request {request.name!r}: {error}") from None
    return Adapter(hashlib.sha256(packed.view(np.uint8).data).digest(), packed)


def _folder(path: str, access: hub.Access) -> Path:
    folder = local_path("lora_path", path)
    if folder.exists() or not _HUB_NAME.fullmatch(path):
        return folder
    files = lora.CONFIG_FILE, lora.WEIGHTS_FILE
    return hub.download(path, None, files, quiet=True, field="lora_path", access=access)
