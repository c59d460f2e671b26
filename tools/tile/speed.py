"""Times the tile layer's two forms beside cuBLAS, and beside the same plain loop in Triton. It needs a Hopper GPU."""

import argparse
import ctypes
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

KERNELS = Path(__file__).resolve().with_name("kernels.cu")
PROBLEMS = {"f16": (torch.float16, 4096, 4096, 4096), "float": (torch.float32, 16384, 16384, 8192)}
ROUNDS = 3

Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]


@triton.jit
def plain_loop(x, y, z, m, n, k, bm: tl.constexpr, bn: tl.constexpr, bk: tl.constexpr) -> None:  # noqa: ANN001
    """z += x @ y for whole tiles, which it takes in bands of 16, as `block_index` does."""
    band, place = tl.program_id(0) // (16 * (n // bn)), tl.program_id(0) % (16 * (n // bn))
    rows = (16 * band + place % 16) * bm + tl.arange(0, bm)[:, None]
    columns = place // 16 * bn + tl.arange(0, bn)[None, :]
    xs, ys = x + rows * k + tl.arange(0, bk)[None, :], y + tl.arange(0, bk)[:, None] * n + columns
    sums = tl.load(z + rows * n + columns).to(tl.float32)
    for first in range(0, k, bk):
        sums = tl.dot(tl.load(xs + first), tl.load(ys + first * n), sums, input_precision="ieee")
    tl.store(z + rows * n + columns, sums.to(z.dtype.element_ty))


def by_triton(tile: list[int], x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> None:
    plain_loop[(z.numel() // (tile[0] * tile[1]),)](x, y, z, *z.shape, x.shape[1], *tile, num_warps=8)


def by_tiles(function: Callable[..., None], x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> None:
    function(*(ctypes.c_void_p(matrix.data_ptr()) for matrix in (x, y, z)), *z.shape, x.shape[1])


def build(include: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        flags = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, f"-I{include}", f"-I{KERNELS.parents[2]}", KERNELS, "-o", library], check=True)
        return ctypes.CDLL(library)


def contenders(library: ctypes.CDLL, element: str) -> dict[str, Product]:
    products: dict[str, Product] = {"cuBLAS": lambda x, y, z: torch.mm(x, y, out=z)}
    for form, *sides in re.findall(rf"EXPORT\((\w+), {element}, (\d+), (\d+), (\d+)\)", KERNELS.read_text()):
        tile = "x".join(sides)
        products[f"{form} {tile}"] = partial(by_tiles, library[f"{form}_{element}_{tile}"])
        products[f"Triton {tile}"] = partial(by_triton, list(map(int, sides)))
    return products


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # keeps the GPU busy while the host enqueues the first timed call
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def compare(products: dict[str, Product], dtype: torch.dtype, m: int, n: int, k: int) -> None:
    x, y, z = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((m, k), (k, n), (m, n)))
    expected = x[-256:].double() @ y.double()
    for name, product in products.items():
        product(x, y, z.zero_())
        if not (z[-256:] - expected).norm() < 1e-3 * expected.norm():
            raise RuntimeError(f"{name} is wrong")

    repeats = 20 if dtype.itemsize == 2 else 1
    rounds = [[milliseconds(partial(each, x, y, z), repeats) for each in products.values()] for _ in range(ROUNDS)]
    speeds = [2e-9 * m * n * k / statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"{dtype}, {m} x {n} x {k}, on an {torch.cuda.get_device_name()}")
    for name, speed in zip(products, speeds, strict=True):
        print(f"  {name:22} {speed:6.1f} TFLOP/s  {speed / speeds[0]:.2f} of cuBLAS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("include", type=Path, help="the installed include folder, such as build/installed/include")
    library = build(parser.parse_args().include)
    for element, problem in PROBLEMS.items():
        compare(contenders(library, element), *problem)


if __name__ == "__main__":
    main()
