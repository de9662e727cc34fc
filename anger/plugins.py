"""Front ends and back ends from other modules: their registration, import and source digests.

Importing this module does not import torch.
"""

import ast
import hashlib
import importlib
import os
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from anger.errors import AngerError

ENTRY_POINT_GROUP = "anger.plugins"
ENVIRONMENT_VARIABLE = "ANGER_PLUGINS"
# The classes of plug-ins by role and kind. `anger.models.registry` lists the built-in kinds.
PLUGIN_CLASSES: dict[str, dict[str, type]] = {"frontend": {}, "backend": {}}
_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
_source_digests: dict[type, str] = {}


def register_frontend[Class: type](name: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a `FrontEnd` available as `frontend=NAME`.

    Args:
        name: The kind, which configs and model files store. Letters, digits, `_` and `-`.
    """
    _check_name("frontend", name)
    return partial(_register_class, "frontend", name)


def register_backend[Class: type](name: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a `BackEnd` available as `backend=NAME`.

    Any other `nn.Module` with the same constructor and `forward` is accepted too.

    Args:
        name: The kind, which configs and model files store. Letters, digits, `_` and `-`.
    """
    _check_name("backend", name)
    return partial(_register_class, "backend", name)


def import_plugins(names: Iterable[str] = ()) -> None:
    """Import the installed plug-ins, those in `ANGER_PLUGINS`, and `names`.

    Args:
        names: Paths of `.py` files, or names of modules on `sys.path` or in the working directory.
    """
    _import_entry_points()
    for name in map(str.strip, [*os.environ.get(ENVIRONMENT_VARIABLE, "").split(","), *names]):
        if name:
            _import_plugin(name)


def list_source_digests(modules: Iterable[object]) -> list[str]:
    """Return, for those of `modules` that are plug-ins, the source's digest at registration."""
    return [_source_digests[type(m)] for m in modules if type(m) in _source_digests]


def _check_name(role: str, name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII)):
        raise AngerError(f'register_{role} takes a name such as "my_{role}", not {name!r}')


def _register_class[Class: type](role: str, name: str, cls: Class) -> Class:
    from anger.models.registry import check_plugin_class

    check_plugin_class(role, name, cls)
    previous = PLUGIN_CLASSES[role].get(name, cls)
    if (previous.__module__, previous.__qualname__) != (cls.__module__, cls.__qualname__):
        raise AngerError(
            f"the {role} {name!r} is already registered by "
            f"{previous.__module__}.{previous.__qualname__}"
        )
    PLUGIN_CLASSES[role][name] = cls
    # Not on first use: an edit during a sweep must not relabel the code that is running.
    _source_digests[cls] = _compute_source_digest(cls.__module__)
    return cls


@cache
def _import_entry_points() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with _report_import_errors(entry_point.value):
            entry_point.load()


def _import_plugin(name: str) -> None:
    if name.endswith(".py"):
        path = Path(name).expanduser().absolute()
        module_name = path.stem
        if not path.is_file():
            raise AngerError(f"plug-in {name}: no such file")
    else:
        path, module_name = Path(f"{name}.py").absolute(), name
    if "/" in module_name or not all(module_name.split(".")):
        raise AngerError(f"plug-in {name}: give a module's name, or a path that ends in .py")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that no file in it replaces a library
    importlib.invalidate_caches()
    with _report_import_errors(module_name):
        imported_path = getattr(importlib.import_module(module_name), "__file__", None)
    if path.is_file() and not (imported_path and path.samefile(imported_path)):
        raise AngerError(f"plug-in {name}: another module is named {module_name}; rename {path}")


@contextmanager
def _report_import_errors(name: str) -> Iterator[None]:
    try:
        yield
    except AngerError as error:
        raise AngerError(f"plug-in {name}: {error}") from error
    except Exception as error:  # the plug-in's code can raise any exception
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise AngerError(
                f"plug-in {name}: no such module in the working directory or on Python's path"
            ) from error
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise AngerError(f"plug-in {name}: {type(error).__name__}: {error}{location}") from error


def _compute_source_digest(module_name: str) -> str:
    """Digest a module's top-level package and, transitively, the modules that it imports.

    Installed libraries are left out, unless the module itself belongs to one.
    """
    root = module_name.partition(".")[0]
    if not getattr(sys.modules.get(module_name), "__file__", None):
        return uuid.uuid4().hex  # defined interactively: no other process may reuse its results
    digest, pending, visited = hashlib.sha256(), [root], {"anger", *sys.stdlib_module_names}
    while pending:
        visited.add(name := pending.pop(0))
        for path in _list_source_files(name, include_library=name == root):
            source = path.read_bytes()
            digest.update(hashlib.sha256(source).digest())
            pending += sorted(_list_imported_packages(source) - {*visited, *pending})
    return digest.hexdigest()[:32]


def _list_source_files(name: str, include_library: bool) -> list[Path]:
    """Return the files of a top-level module or package, without importing it."""
    if (module := sys.modules.get(name)) is not None:
        file, directories = getattr(module, "__file__", None), getattr(module, "__path__", None)
    elif spec := find_spec(name):
        file, directories = spec.origin, spec.submodule_search_locations
    else:
        return []
    roots = [Path(root) for root in directories or filter(None, [file])]
    roots = [r for r in roots if include_library or _LIBRARY_DIRECTORIES.isdisjoint(r.parts)]
    paths = (p for root in roots for p in (sorted(root.rglob("*.py")) if directories else [root]))
    return [path for path in paths if path.is_file()]


@cache
def _list_imported_packages(source: bytes) -> set[str]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # a compiled module, or an unused file of a package
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}
