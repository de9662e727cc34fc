"""The base class of configuration schemas."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """An immutable config that refuses unknown keys and values of another type.

    Defaults are in `conf/` only.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)
