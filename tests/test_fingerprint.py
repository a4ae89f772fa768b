"""A fingerprint changes with all that a function or an object reads, and with nothing else."""

import dataclasses
import importlib
import multiprocessing
import random
import re
import sys
import threading
import types
import uuid

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from s3stream.fingerprint import MAX_BYTES, code_digest, fingerprint, reachable
from tests.support.data import python, write

PROGRAM = """
import dataclasses, enum, functools, random
from random import randrange
import numpy as np, torch
SIZE = 8
class Kind(enum.Enum):
    A = 1
@dataclasses.dataclass
class Step:
    names: frozenset = frozenset({"a", "b", "c", "d"})
    scale = 2
    def __call__(self, x):
        return helper(x) * self.scale + randrange(2) + np.random.rand() + (x in {"p", "q", "r"})
    @property
    def kind(self):
        return Kind.A
@functools.cache
def helper(x, power=3):
    return [helper(x - 1) + SIZE + config.offset + table[0] + weights.sum() for _ in range(power)]
table, weights = np.arange(4), torch.ones(3)
step = functools.partial(Step())
"""

CONFIG = """
import random, types
settings = types.SimpleNamespace(size=32, generator=random.Random(0))
"""
PACKAGE = """
from . import config
from .config import settings
def by_module():
    return config.settings.size
def by_name():
    return settings.size
class Step:
    def __call__(self):
        return by_name()
def imports_module():
    from . import config
    return config.settings.size
def imports_name():
    from .config import settings
    return settings.size
"""


@pytest.fixture
def users_package(tmp_path, monkeypatch):
    """Imports a new package. An installed one says that it lies in site-packages."""
    name = f"project_{uuid.uuid4().hex}"
    write(tmp_path, {f"{name}/__init__.py": PACKAGE.encode(), f"{name}/config.py": CONFIG.encode()})
    monkeypatch.syspath_prepend(tmp_path)

    def load(is_installed):
        package = importlib.import_module(name)
        if is_installed:
            package.__file__ = f"/another/environment/site-packages/{name}/__init__.py"
        return package

    yield load
    del sys.modules[name], sys.modules[f"{name}.config"]


def program(text=PROGRAM):
    names = {"__name__": "__main__", "config": types.ModuleType("settings_of_the_user")}
    names["config"].offset = 0
    exec(text, names)
    return names


@pytest.mark.parametrize("digest", [fingerprint, code_digest])
@pytest.mark.parametrize(
    "edit",
    [
        "SIZE = 9",
        "Step.scale = 3",
        "step.func.names = frozenset('x')",
        "config.offset = 1",
        "table[2] = 7",
        "weights[1] = 2",
        "helper.__wrapped__.__defaults__ = (4,)",
        "def helper(x): return x",
        "Step.__call__ = lambda self, x: x",
    ],
)
def test_an_edit_changes_it_and_drawing_numbers_does_not(digest, edit):
    names = program()
    before = digest(names["step"])
    random.random(), np.random.rand(), torch.rand(1)
    assert before is not None and digest(names["step"]) == before
    exec(edit, names)
    assert digest(names["step"]) not in (None, before)


def test_the_digest_of_code_is_the_same_in_every_run_and_at_any_line(monkeypatch):
    script = "from tests.test_fingerprint import *; print(code_digest(program()['step']).text)"
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert python(script).strip() == code_digest(program("# A comment.\n" + PROGRAM)["step"]).text


@pytest.mark.parametrize("steps", [transforms, v2])
def test_it_sees_into_torchvision(steps):
    recipe = steps.Compose([steps.RandomResizedCrop(8), steps.RandAugment(), steps.Lambda(lambda x: x)])
    before = fingerprint(recipe)
    recipe(torch.zeros(3, 9, 9, dtype=torch.uint8))
    assert before is not None and fingerprint(recipe) == before
    recipe.transforms[0].size = (9, 9)
    assert fingerprint(recipe) != before


def test_it_sees_shared_values_and_ignores_locks():
    @dataclasses.dataclass
    class Holder:
        epoch: object
        others: object

    holder = Holder(multiprocessing.Value("i"), [threading.Lock(), re.compile("a"), np.add, torch.flip])
    before = fingerprint(holder)
    assert before is not None
    holder.epoch.value = 1
    assert fingerprint(holder) not in (None, before)


def test_it_admits_what_it_cannot_see():
    generator = (number for number in range(3))
    assert fingerprint(generator) is None
    assert fingerprint(np.empty(MAX_BYTES + 1, np.uint8)) is None
    assert code_digest([generator, 1]) != code_digest([generator, 2])


def test_a_setting_in_a_users_module_counts_however_it_is_reached(tmp_path, monkeypatch):
    (tmp_path / "training_config.py").write_text("SIZE = 32")
    monkeypatch.syspath_prepend(tmp_path)
    import training_config

    def imports_it():
        import training_config

        return training_config.SIZE

    def imports_from_it():
        from training_config import SIZE

        return SIZE

    holders = [imports_it, imports_from_it, {"config": training_config}]
    before = list(map(fingerprint, holders))
    assert None not in before and before == list(map(fingerprint, holders))
    training_config.SIZE = 48
    assert set(before).isdisjoint(map(fingerprint, holders))


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize("reader", ["by_module", "by_name", "Step()", "imports_module", "imports_name"])
def test_a_setting_in_a_users_package_counts_even_if_it_is_installed(users_package, is_installed, reader):
    package = users_package(is_installed)
    holder = eval(reader, vars(package))
    before = fingerprint(holder)
    assert before is not None and fingerprint(holder) == before
    assert reachable(holder, (random.Random,)) == [package.config.settings.generator]
    package.config.settings.size = 48
    assert fingerprint(holder) not in (None, before)


@pytest.mark.parametrize("module", ["helper", "folder_without_init.helper"])
def test_a_module_that_is_yet_to_be_imported_counts_in_a_digest_and_is_not_run(tmp_path, monkeypatch, module):
    """In a notebook, only the workers may ever import it."""
    step = program(f"def step(): import {module}, not_there")["step"]

    def digest_with(source):
        monkeypatch.syspath_prepend(write(tmp_path, {f"{module.replace('.', '/')}.py": source}))
        return code_digest(step)

    assert digest_with(b"exit(1)") == digest_with(b"exit(1)") != digest_with(b"exit(2)")
    assert digest_with(b"#" * 100_000).size < 1000  # A function that seems large is checked less often.


@pytest.mark.parametrize("member", ["helper", "config"], ids=["yet to be imported", "imported"])
def test_a_submodule_that_is_imported_by_name_counts_in_a_digest(users_package, tmp_path, member):
    name = users_package(is_installed=False).__name__
    step = program(f"def step(): from {name} import {member}")["step"]
    before = code_digest(step)
    write(tmp_path, {f"{name}/helper.py": b"SIZE = 2"})
    assert (code_digest(step) != before) == (member == "helper")


def test_a_package_that_was_reinstalled_under_a_running_program_has_a_digest_of_its_own(tmp_path):
    """That program still runs the old code, so a later one must not get its results."""
    script = """
import os, sys
from s3stream.fingerprint import code_digest
sys.path.append(sys.argv[1])
import project
os.utime(project.__file__, (int(sys.argv[2]),) * 2)
print(code_digest(project.step).text)
"""
    folder = write(tmp_path / "site-packages", {"project.py": b"def step(): pass"})
    reinstalled, *installed_before = (python(script, folder, str(when)) for when in (1 << 32, 1, 2))
    assert installed_before[0] == installed_before[1] != reinstalled


def test_a_module_that_refuses_questions_does_not_hide_the_function(monkeypatch):
    odd = types.ModuleType("odd")
    odd.__getattr__ = lambda name: 1 / 0
    monkeypatch.setitem(sys.modules, "odd", odd)
    steps = [program(f"def step(): import odd; return {number}")["step"] for number in range(2)]
    assert code_digest(steps[0]) != code_digest(steps[1])


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_variables_of_any_environments_packages_are_left_out_of_a_digest(users_package, is_installed):
    package = users_package(is_installed)
    before = code_digest(package.by_module)
    package.config.settings.size = 48
    assert (code_digest(package.by_module) == before) == is_installed
