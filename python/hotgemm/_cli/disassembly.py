"""A kernel's PTX or SASS, read out of libhotgemm by NVIDIA's cuobjdump."""

import functools
import os
import re
import shutil
import subprocess
import sys

from .._ops import libraries


def symbol(kernel: str) -> str:
    """The mangled name of a kernel such as wide_bf16_128x256, whose parts are its template's arguments."""
    *grouped, family, operand_format, numbers = kernel.split("_")
    template = "(?:7swapped|6narrow)" if family == "swapped" else f"{len(family)}{family}"
    traits = f"NS_{len(operand_format)}(?i:{operand_format})E"
    sizes = [] if family == "tcgen05" else numbers.split("x")
    arguments = (f"NS_7StackedI{traits}EE" if grouped else traits) + "".join(f"Li{n}E" for n in sizes)
    mangled = re.compile(f"_ZN7hotgemm{template}I{arguments}E")
    if found := next(filter(mangled.match, _symbols()), None):
        return found
    raise RuntimeError(f"the library has no symbol for {kernel}")


def sass(kernel: str) -> str:
    """The machine code for each architecture that the kernel was built for."""
    _find("nvdisasm")  # cuobjdump runs it
    dump = cuobjdump("--dump-sass", "--function", symbol(kernel))
    sections = (section for section in dump.split("Fatbin ") if "Function :" in section)
    return "\n".join(section[section.index("\tcode for") :].rstrip() + "\n" for section in sections)


def ptx(kernel: str) -> str:
    """The kernel's entry in each module that has it, under that module's target."""
    entry = re.compile(rf"^[.\w ]*\.entry {symbol(kernel)}\(.*?^\}}\s*?(?=^\s*(?:\.|//|\Z))", re.MULTILINE | re.DOTALL)
    found = [
        f".target {module.split()[0]}\n\n{match[0]}"
        for module in cuobjdump("--dump-ptx").split("\n.target ")[1:]
        if (match := entry.search(module))
    ]
    if not found:
        raise RuntimeError(f"the library holds no PTX for {kernel}, only machine code: use --sass")
    return "\n".join(found)


@functools.cache
def _symbols() -> list[str]:
    """The names under which the host code registers the kernels."""
    return [name.decode() for name in re.findall(rb"_ZN7hotgemm\w+", libraries.find("libhotgemm.so").read_bytes())]


def cuobjdump(*arguments: str) -> str:
    command = [_find("cuobjdump"), *arguments, str(libraries.find("libhotgemm.so"))]
    ran = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | {"PATH": _tool_path()})
    if ran.returncode:
        raise RuntimeError(f"{command[0]} failed: {ran.stderr.strip()}")
    return ran.stdout


def _find(tool: str) -> str:
    if found := shutil.which(tool, path=_tool_path()):
        return found
    raise RuntimeError(f"{tool} is needed, from the CUDA toolkit or from `pip install nvidia-cuda-{tool}`")


def _tool_path() -> str:
    """NVIDIA's wheels come first, since an installed toolkit may be too old to read the library."""
    wheels = [f"{folder}/nvidia/cu13/bin" for folder in sys.path if folder]
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return os.pathsep.join([*wheels, f"{toolkit}/bin", *os.get_exec_path()])
