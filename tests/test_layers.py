"""Imports point down the list, as docs/architecture.md says."""

import ast
import collections
import graphlib
import pickle

import s3stream
from s3stream import errors
from tests.support.data import ROOT, python

LAYERS = [
    "__main__", "cli", "demo", "profiling", "integrations", "loading", "dataset", "transforms", "generators",
    "fingerprint", "packages", "indexing", "reading", "images", "index", "cache", "store", "stats", "stages",
    "machine", "process", "internals", "errors",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    package = ROOT / "s3stream"
    modules = [path for path in package.rglob("*.py") if path != package / "__init__.py"]
    assert modules
    for path in modules:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for name in imports(path):
            if path.parent.name not in ("augmentation", "demo"):
                assert not name.startswith("torchvision"), f"{path} imports {name}"
            if name.startswith("s3stream."):
                assert LAYERS.index(name.split(".")[1]) >= LAYERS.index(layer), f"{path} imports {name}"


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checkers count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "s3stream").rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(paths)


def test_no_folder_has_more_than_16_python_files():
    paths = [
        path for top in ("s3stream", "tests", "benchmarks", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    counts = collections.Counter(path.parent for path in paths)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_the_lower_layers_and_the_command_line_load_without_torch():
    code = "import sys, s3stream.cli, s3stream.reading; from s3stream import build_index, S3Options, Index\n"
    assert python(code + "print('torch' in sys.modules)") == "False\n"


def test_torchvision_is_optional():
    code = """
import sys
sys.modules["torchvision"] = None
from s3stream import DataLoader, diagnose, transforms
print(len(list(DataLoader(range(4), 2, num_workers=0, batch_transform=abs))))
try:
    transforms.PerImage(abs)
except ValueError as error:
    print(error)
"""
    assert python(code).startswith("2\nPerImage needs torchvision")


def test_every_public_name_resolves():
    assert all(getattr(s3stream, name).__name__ == name for name in s3stream.__all__)
    assert set(s3stream.__all__) <= set(dir(s3stream))
    assert not hasattr(s3stream, "nothing")


def test_every_error_is_built_from_one_string():
    kinds = [kind for name, kind in vars(errors).items() if name.endswith("Error")]
    assert len(kinds) > 5
    for kind in kinds:
        assert issubclass(kind, s3stream.S3StreamError)
        assert str(pickle.loads(pickle.dumps(kind("why")))) == "why"
