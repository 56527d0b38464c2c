"""The commands of docs/install.md, run as written in an environment that starts with only torch."""

import json
import re
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from packaging.utils import canonicalize_name, parse_wheel_filename

pytestmark = pytest.mark.installs

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "install.md").read_text()
NVIDIA_ONLY = {
    f"native-ops-{name}"
    for name in ("reductions", "norm", "sort", "scan", "pointwise", "index", "image", "optim")
}
OURS = {
    "NVIDIA": {"native-core", "native-cutedsl", "native-ops-topk", *NVIDIA_ONLY},
    "AMD": {"native-core", "native-flydsl", "native-ops-topk"},
}
COMPILER = {
    "NVIDIA": {
        "apache-tvm-ffi",
        *(f"nvidia-cutlass-dsl{x}" for x in ("", "-libs-cu12", "-libs-cu13")),
    },
    "AMD": {"flydsl"},
}
EMULATOR = {"msgpack", "pyelftools", "ziglang"}


def commands(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
    assert blocks, f"no commands under {heading}"
    return blocks.replace("\\\n", "").splitlines()


def installs(*headings):
    return [
        pytest.param(line, gpu, id=f"{heading}, {line.split()[0]}, {gpu}")
        for heading in headings
        for line in commands(heading)
        if " install " in line and (gpu := line.rpartition("  # ")[2])
    ]


class User:
    """Someone with a clone, wheels built from it, and an active virtual environment."""

    def __init__(self, shell, home):
        self.shell, self.home, self.lookups, self.fetched = shell, home, [], set()
        shell('uv venv --python "$1" "$2"', sys.executable, home / "venv")
        shell.env |= {
            "VIRTUAL_ENV": str(home / "venv"),
            "PATH": f"{home / 'venv' / 'bin'}:{shell.env['PATH']}",
            "REPO": shell.folder.as_uri(),
            "NATIVE_OPS_CACHE_DIR": str(home / "cache"),
            # This means no isolation, which saves pip seconds a package. uv's builds keep theirs.
            "PIP_NO_BUILD_ISOLATION": "0",
            # Bytecode that is kept apart outlives the reinstalls between tests.
            "PYTHONPYCACHEPREFIX": str(home / "bytecode"),
        }
        self.start_over()
        shell(commands("From wheels")[0])
        self.wheels = {parse_wheel_filename(w.name)[0]: w for w in shell.folder.glob("dist/*.whl")}

    def start_over(self, *ours):
        """Leave torch, pip and a build backend, and these wheels of ours with what they need."""
        release = torch.__version__.partition("+")[0]
        wheels = [
            f"{self.wheels[name]}{'[compiler]' * (name == 'native-cutedsl')}" for name in ours
        ]
        offline = "--offline" if frozenset(ours) in self.fetched else ""
        line = f'unset UV_INDEX; uv pip install {offline} --exact pip hatchling "$@"'
        self.shell(line, f"torch=={release}", *wheels)
        self.fetched.add(frozenset(ours))
        self.lookups.clear()

    def installed(self):
        listed = json.loads(self.shell("uv pip list --quiet --format json"))
        return {canonicalize_name(entry["name"]) for entry in listed}

    def ours(self):
        return self.installed() & set(self.wheels)

    def job(self, name):
        """What a function of jobs.py returns, in a new process that is far from any source."""
        output = self.shell('python -P "$1" "$2"', HERE / "jobs.py", name, cwd=self.home)
        return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def user(new_clone, tmp_path_factory):
    """Installers find our names on an index of the test's own, which notes each look-up."""
    user = User(new_clone(), tmp_path_factory.mktemp("home"))
    for name, wheel in user.wheels.items():
        (user.home / "index" / name).mkdir(parents=True)
        shutil.copy(wheel, user.home / "index" / name)

    class Index(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            if self.path.startswith("/native-"):
                user.lookups.append(self.path.split("/")[1])

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # uv connects all at once, and a dropped attempt costs a second

    with Server(("127.0.0.1", 0), partial(Index, directory=user.home / "index")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        # uv goes on to its usual index for other names. pip is given those packages beforehand.
        user.shell.env |= {"UV_INDEX": url, "PIP_INDEX_URL": url}
        yield user
        server.shutdown()


def assert_only_for(gpu, installed, line):
    ours = OURS[gpu] | ({"native-ops"} if "native-ops[" in line else set())
    (other,) = COMPILER.keys() - {gpu}
    assert {name for name in installed if name.startswith("native-")} == ours
    assert COMPILER[gpu] <= installed
    assert not installed & (COMPILER[other] | EMULATOR)


@pytest.mark.parametrize("line, gpu", installs("From a clone", "From a git URL", "From wheels"))
def test_installs_one_backend_and_asks_no_index_for_our_names(user, line, gpu):
    if line.startswith("pip"):  # which would take a minute to fetch and unpack a compiler
        user.start_over(*OURS[gpu])
        user.shell('uv pip uninstall "$@"', *OURS[gpu])
    else:
        user.start_over()
    user.shell(line)
    assert user.lookups == []
    assert_only_for(gpu, user.installed(), line)


@pytest.mark.parametrize("line, gpu", installs("Once published"))
def test_the_published_commands_resolve_from_an_index(user, line, gpu):
    user.start_over()
    user.shell(f"uv {line}")
    assert set(user.lookups) == {"native-ops", *OURS[gpu]}
    assert_only_for(gpu, user.installed(), line)


def test_pip_asks_the_index_for_a_sibling_that_is_left_out(user):
    user.start_over(*OURS["AMD"])
    user.shell('uv pip uninstall "$@" && pip install dist/native_ops_topk-*.whl', *OURS["AMD"])
    assert set(user.lookups) == {"native-core"}


def test_bare_topk_names_the_backend_and_then_uses_it(user):
    user.start_over()
    user.shell('uv pip install "git+$REPO#subdirectory=packages/native-ops-topk"')
    assert user.ours() == {"native-core", "native-ops-topk"}
    assert not user.installed() & (COMPILER["NVIDIA"] | COMPILER["AMD"])

    (warning,) = user.job("warnings_of_gpu_calls")
    fix = warning.partition("To fix it: ")[2]
    assert f"fix: {fix}\n" in user.shell(*commands("Checking an install"))
    user.shell(fix, cwd=user.home)
    assert user.lookups == []
    assert user.ours() == OURS["NVIDIA"] - NVIDIA_ONLY
    assert user.job("topk_on_nvidia") == {"ops": ["topk", "topk.values"], "kernels": 1}


@pytest.mark.parametrize(
    "line",
    [
        "pip install ./packages/native-{core,ops-topk}",
        "uv pip install --no-sources -e packages/native-core -e packages/native-ops-topk",
        "uv pip install dist/native_{core,ops_topk}-*.whl",
    ],
    ids=["clone", "editable", "wheels"],
)
def test_the_command_for_a_missing_backend_works_from_any_folder(user, line):
    user.start_over(*OURS["AMD"])
    user.shell(f'uv pip uninstall "$@" && {line}', *OURS["AMD"])
    ask = "from native_core.base import origin; print(origin.install_command('native-flydsl'))"
    user.shell(user.shell('python -c "$1"', ask), cwd=user.home)
    assert user.lookups == []
    assert user.ours() == OURS["AMD"]
    assert ("native-core" in user.shell("uv pip list --editable")) == (" -e " in line)


def test_reductions_work_without_topk_and_uninstall_to_stock_torch(user):
    user.start_over(*OURS["NVIDIA"] - {"native-ops-topk"})
    result = user.job("sum_on_nvidia")
    assert "sum.dim_IntList" in result["ops"] and "topk" not in result["ops"]
    assert result["kernels"] == 1
    assert "\nCUDA (inactive)" in result["table"]  # the stock kernel, beneath ours

    user.start_over("native-ops", *OURS["NVIDIA"])
    user.shell(*commands("Uninstalling"))
    stock = user.job("dispatch_table")
    assert "\nCUDA: registered" in stock and "\nCUDA (inactive)" not in stock
    assert list(user.home.glob("venv/lib/*/site-packages/native_*")) == []
    assert not (user.home / "venv" / "bin" / "native-ops").exists()


@pytest.mark.parametrize(
    "name, job, op",
    [
        ("norm", "softmax_on_nvidia", "_softmax"),
        ("sort", "sort_on_nvidia", "median"),
        ("scan", "scan_on_nvidia", "cumsum"),
        ("index", "index_on_nvidia", "flip"),
        ("image", "image_on_nvidia", "avg_pool2d"),
        ("pointwise", "pointwise_on_nvidia", "mul.Tensor"),
        ("optim", "optim_on_nvidia", "_foreach_norm.Scalar"),
    ],
)
def test_an_op_package_works_with_only_core_and_the_backend(user, name, job, op):
    user.start_over("native-core", "native-cutedsl", f"native-ops-{name}")
    result = user.job(job)
    assert op in result["ops"] and not {"topk", "sum.dim_IntList"} & set(result["ops"])
    assert result["kernels"] == 1


@pytest.fixture(scope="module")
def first_wheels(user):
    """The wheels of the first release, built from its commit."""
    root, folder = HERE.parents[1], user.home / "first"
    if not (root / ".git").exists():
        pytest.skip("needs the repository's history")
    commit = re.search(r"(?m)^\w+", (root / "scripts" / "untagged_releases.txt").read_text())[0]
    folder.mkdir()
    user.shell('git -C "$1" archive "$2" packages | tar -x', root, commit, cwd=folder)
    user.shell(commands("From wheels")[0], cwd=folder)
    return {parse_wheel_filename(wheel.name)[0]: wheel for wheel in folder.glob("dist/*.whl")}


@pytest.fixture
def early_user(user, first_wheels):
    """The user, with the first release's NVIDIA packages."""
    user.start_over(*OURS["NVIDIA"])
    wheels = [first_wheels[name] for name in OURS["NVIDIA"] & first_wheels.keys()]
    user.shell('uv pip install --no-deps --reinstall "$@"', *wheels)
    return user


def test_the_install_command_upgrades_the_first_release(early_user):
    user = early_user
    user.shell(commands("From wheels")[1])
    assert user.lookups == []
    (site,) = user.home.glob("venv/lib/*/site-packages")
    for name in OURS["NVIDIA"]:
        package = name.replace("-", "_")
        assert source_in(site / package) == source_in(
            user.shell.folder / "packages" / name / "src" / package
        )
    assert user.job("topk_on_nvidia")["kernels"] == 1


def source_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_a_new_op_package_does_not_accept_the_first_core(early_user):
    said = early_user.shell("pip install --no-index dist/native_ops_norm-*.whl", status=1)
    assert "No matching distribution found for native-c" in said


def test_the_amd_install_plans_a_call_and_imports_its_kernels(user):
    user.start_over(*OURS["AMD"])
    assert user.job("topk_on_amd") == "register"
