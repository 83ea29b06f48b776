"""Under qemu: arm64 gives this machine's bits, and a CPU gets only the targets that it runs."""

import re
import shutil
from pathlib import Path

import pytest

from onnxmill.kernels import build
from tests.kernels.cases import CASES
from tests.kernels.driver import compile_driver, drivers
from tests.kernels.machines import Runtime, assert_same_bits, lacking

# A static driver would need none, but zig takes a minute to build musl.
ARM64_SYSTEM = Path("/usr/aarch64-linux-gnu")


def emulated(machine, folder, system="/", flags=()):
    """From the name of a CPU to its drivers."""
    if not shutil.which(qemu := f"qemu-{machine}") or not Path(system).exists():
        lacking(f"This needs {qemu}, from Debian's qemu-user, and libc6-arm64-cross.")
    triple = f"{machine}-{build.host_triple().partition('-')[2]}"
    objects = compile_driver(folder, triple, flags)
    build.zig(triple, "-mcpu=baseline", "-O2", "-g0", *objects, "-o", folder / "driver")
    return lambda cpu: drivers(qemu, "-L", system, "-cpu", cpu, folder / "driver")


@pytest.fixture(scope="module")
def arm64(tmp_path_factory):
    return emulated("aarch64", tmp_path_factory.mktemp("arm64"), ARM64_SYSTEM)


@pytest.fixture(scope="module")
def x86(tmp_path_factory):
    if not build.host_triple().startswith("x86_64-linux"):
        pytest.skip("It borrows this system's C library, which is not for x86-64 Linux.")
    # Which instructions the compiler may use is in question, and optimizing would take 20 s.
    flags = ["-O0", "-fno-sanitize=undefined"]
    return emulated("x86_64", tmp_path_factory.mktemp("x86"), flags=flags)


def test_arm64_gives_the_same_bits(arm64):
    with arm64("neoverse-n1") as targets:
        for name, make in CASES.items():
            assert_same_bits(make().run(targets["neon_dot"]), make().run(Runtime()), name)


def test_arm64_without_dot_products_has_no_target(arm64):
    with arm64("cortex-a72") as targets:
        assert not targets


@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell,-avx2", "Haswell,-fma", "Haswell,-xsave"])
def test_x86_without_all_that_avx2_needs_has_no_target(x86, cpu):
    with x86(cpu) as targets:
        assert not targets


def test_x86_with_only_avx2_meets_no_later_instruction(x86):
    with x86("Haswell") as targets:
        assert list(targets) == ["avx2"]
        for name, make in CASES.items():
            if re.search("gated|limit|96 wide|100 wide|heads of 24|softcap|odd sizes|rule$", name):
                assert_same_bits(make().run(targets["avx2"]), make().run(Runtime()), name)
