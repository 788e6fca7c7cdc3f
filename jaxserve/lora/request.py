"""How a request names its LoRA adapter."""

from __future__ import annotations

import os
from dataclasses import dataclass

from jaxserve.checks import is_integer


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that PEFT saved. The engine reads it once for each id and path."""

    lora_name: str
    lora_int_id: int  # from 1
    lora_path: str | os.PathLike[str] = ""  # a folder, or a name on the Hugging Face hub
    base_model_name: str | None = None  # a label, like `lora_name`
    load_inplace: bool = False  # read the files again, in each call that is given this object

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise ValueError(f"lora_name must be a string, not {self.lora_name!r}")
        number = self.lora_int_id
        if not is_integer(number) or number < 1:
            raise ValueError(f"lora_int_id must be an integer from 1, not {number!r}")
        if not isinstance(self.lora_path, str | os.PathLike) or self.lora_path == "":
            raise ValueError(f"lora_path must be a folder or a hub name, not {self.lora_path!r}")
        if not isinstance(self.load_inplace, bool):
            raise ValueError(f"load_inplace must be True or False, not {self.load_inplace!r}")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
