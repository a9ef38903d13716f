"""`make gpu-check`: runs its parts one after another, whatever fails, and writes one report.

It needs no network and installs nothing for good, so it runs on a compute node with that node's own Python and torch.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NODE_NEEDS = ["torch", "numpy", "accelerate", "transformers", "sklearn", "matplotlib"]
CARRIED = ["deepspeed", "pydantic", "pytest", "pytest_timeout", "xdist"]
TITLES = {
    1: "The main job",
    2: "Parity with plain torch",
    3: "Speed and memory",
    4: "Fine-tuning on chats",
    5: "Context and tensor parallelism",
}

ONE_RANK = "metrics[1-"
TWO_RANKS = (
    "metrics[2- or (other_shapes and Stock) or (working_weights and Language) "
    "or (fp16_overflow and half_weights) or (penalty_through and 2-fsdp-False) or bit_for_bit_in_bf16 "
    "or (vocabulary and plain) or (gathers_once and Language) or recurrent or two_ranks_on_gpus "
    "or (features_on_device and (fsdp or zero3) and not offload)"
)
FACTS = """
import platform, torch, accelerate, transformers
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(len(names), "GPU(s):", ", ".join(sorted(set(names))))
versions = [f"{library.__name__} {library.__version__}" for library in (torch, accelerate, transformers)]
print(f"Python {platform.python_version()}", *versions, sep=", ")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", default="1,2,3,4,5", help="default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a rehearsal at tiny sizes")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="from `make gpu-wheels`")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=450, help="the limit of a part; default: %(default)s")
    options = parser.parse_args()
    parts = options.part.replace(",", " ").split()
    if not parts or not set(parts) <= set(map(str, TITLES)):
        parser.error(f"PART should be 1, 2, 3, 4, 5 or a list such as 1,3, not {options.part!r}")
    on_gpu = options.device == "cuda"

    with tempfile.TemporaryDirectory(prefix="scaletrain-check-") as packages:
        prepare_environment(options.wheels, Path(packages), on_gpu)
        passed, facts = run([sys.executable, "-c", FACTS], 120)
        if not passed or (on_gpu and "0 GPU(s): \n" in facts):
            sys.exit("torch sees no GPU here. DEVICE=cpu rehearses the check without one.")
        title = "GPU check" if on_gpu else "Rehearsal of the GPU check, on the CPU"
        options.report.write_text(f"# {title}\n\n```\n{facts}```\n")
        failed = [part for part in parts if not run_part(int(part), on_gpu, options.seconds, options.report)]
    verdict = f"Failed: part {', '.join(failed)}." if failed else "Passed."
    append(options.report, f"\n{verdict}\n")
    print(f"{verdict} The report is {options.report}.")
    return bool(failed)


def prepare_environment(wheels, packages, on_gpu):
    """Unpack the wheels that this interpreter lacks into `packages`. The node's own releases are left in charge."""
    lacking = [str(wheel) for wheel in sorted(wheels.glob("*.whl")) if not is_installed(wheel.name.partition("-")[0])]
    if lacking:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", str(packages)]
        subprocess.run([sys.executable, "-m", "pip", *install, *lacking], check=True)
    sys.path.append(str(packages))
    for needed, fix in ((NODE_NEEDS, "Use a Python that has it"), (CARRIED, f"Bring `make gpu-wheels` to {wheels}")):
        for name in needed:
            if importlib.util.find_spec(name) is None:
                sys.exit(f"{sys.executable} can't import {name}. {fix}; see docs/gpus.md.")
    prepend("PYTHONPATH", ROOT, packages)
    prepend("PATH", packages / "bin")
    os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_installed(project):
    try:
        importlib.metadata.distribution(project)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def prepend(variable, *folders):
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def run_part(part, on_gpu, seconds, report):
    print(f"Part {part}: {TITLES[part]}", flush=True)
    started = time.monotonic()
    command, remark = {1: main_job, 2: parity, 3: speed, 4: fine_tuning, 5: axes}[part](on_gpu)
    # A rehearsal shares its cores with other tests, and its time says nothing.
    limit = seconds - (time.monotonic() - started) if on_gpu else None
    passed, output = run(command, limit)
    outcome = f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s. {remark}".strip()
    append(report, f"\n## {part}. {TITLES[part]}\n\n{outcome}\n\n````\n{output}````\n")
    return passed


def main_job(on_gpu):
    files = ["tests/gpu/main_job.py"]
    if on_gpu:
        files.insert(0, "tests/gpu/one_gpu.py")
    return pytest(on_gpu, *files), ""


def parity(on_gpu):
    files = ["tests/test_parity.py", "tests/test_resume.py", "tests/test_engines.py", "tests/gpu/two_ranks.py"]
    files.append("tests/test_features_on_device.py")
    meet = [sys.executable, "-c", "import sys; sys.path.insert(0, 'tests'); import ranks; ranks.meet()"]
    met, output = run(meet, 90)
    if not met:
        return pytest(on_gpu, *files, "-k", ONE_RANK), f"Two ranks can't meet here, so this ran on one: {output[-500:]}"
    chosen = f"({ONE_RANK}) or {TWO_RANKS}" if on_gpu else "same_weights_and_metrics and 2-fsdp-Language"
    return pytest(on_gpu, *files, "-k", chosen), "On one rank and on two."


def speed(on_gpu):
    return [sys.executable, "benchmarks/language_models.py", *([] if on_gpu else ["--models", "tiny"])], ""


def fine_tuning(on_gpu):
    command = [sys.executable, "benchmarks/fine_tuning.py"]
    if not on_gpu:
        contestants = "scaletrain,hf-defaults,hf-padding-free,trl-defaults,trl-packing"
        command += ["--model", "tiny", "--steps", "2", "--contestants", contestants]
    return command, ""


def axes(on_gpu):
    files = ["layouts", "context", "context_recipes", "context_refusals"]
    files += ["tensor", "tensor_leaks", "tensor_recipes", "tensor_state"]
    chosen = ["-k", "not full or compile"] if on_gpu else ["-k", "four_ranks and fsdp-2-2"]
    paths = [f"tests/test_{name}.py" for name in files]
    return pytest(on_gpu, *paths, *chosen, cores_each=5), "On up to four ranks."


def pytest(on_gpu, *arguments, cores_each=3):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--disable-warnings"]
    if on_gpu:
        workers = max(1, min(6, len(os.sched_getaffinity(0)) // cores_each))
        command += ["-n", str(workers), "--dist", "worksteal", "--timeout", "240", "--durations", "5"]
    return [*command, *arguments]


def run(command, seconds):
    """Whether `command` passed, and its output. At the limit it is interrupted, so that it reports what it has."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        late = False
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            late = True
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    if late:
        output += f"\nStopped at its limit of {seconds:.0f} s.\n"
    print(output, end="", flush=True)
    return process.wait() == 0 and not late, output


def append(report, text):
    with report.open("a") as file:
        file.write(text)


if __name__ == "__main__":
    sys.exit(main())
