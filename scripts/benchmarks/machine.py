"""What the benchmark runs on, and which instructions each library may use."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

# Each library reads its own variable as it loads, so they are set before any is imported.
NO_AVX512 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "FAISS_OPT_LEVEL": "avx2",  # for builds with one library a level
    "FAISS_SIMD_LEVEL": "AVX2",  # for builds that choose as they run
    "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CLX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}
PACKAGES = ("torch", "numba", "opencv-python-headless", "faiss-cpu", "kornia", "pyhesaff", "asmk")


def choose_instructions(avx512: bool) -> None:
    """Set the environment of this process and its children."""
    if not avx512:
        os.environ.update(NO_AVX512)
    elif "avx512bw" in _processor():
        # FAISS's wheel has an OpenBLAS that takes new processors for very old ones, and is then slow.
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    elif "avx2" in _processor():
        os.environ["OPENBLAS_CORETYPE"] = "Haswell"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def describe(device: str) -> dict[str, str]:
    """The hardware, the versions, and the instructions that each library says it uses."""
    import cv2
    import torch
    from harness import installed
    from numba.core.registry import cpu_target
    from threadpoolctl import threadpool_info

    model = re.search(r"model name\s*: (.*)", _processor())
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    opencv = [name for name in cv2.getCPUFeaturesLine().split() if not name.endswith("?")]
    uses = {
        "Numba": next((f for f in ("avx512vpopcntdq", "avx512f", "avx2") if f"+{f}" in features), "other"),
        "torch": torch.backends.cpu.get_cpu_capability(),
        "OpenCV": opencv[-1].lstrip("*"),
    }
    if installed("faiss"):
        import faiss

        chooses = hasattr(faiss, "SIMDConfig")
        uses["FAISS"] = faiss.SIMDConfig.get_level_name() if chooses else faiss.get_compile_options()
    if cores := sorted({pool["architecture"] for pool in threadpool_info() if "architecture" in pool}):
        uses["OpenBLAS"] = "/".join(cores)
    versions = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    return {
        "processor": model[1] if model else platform.machine(),
        "threads": str(torch.get_num_threads()),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "instructions": ", ".join(f"{name} {level}" for name, level in uses.items()),
        "versions": ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions),
    }
