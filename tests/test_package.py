"""The package as a user gets it: installed outside the checkout, and run from its README and docs."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def output(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed(tmp_path, source):
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        output(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("attnkit-*-py3-none-any.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    output(*pip, "install", *offline, "--target", site, requirement)
    assert (site / "attnkit" / "py.typed").exists() and list(site.glob("attnkit-*/licenses/LICENSE"))
    settings = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site), "TRITON_INTERPRET": "0"}}
    assert str(site) in output(sys.executable, "-c", "import attnkit; print(attnkit.__file__)", **settings)
    assert "error against float64" in output(site / "bin" / "attnkit", "demo", **settings)


def test_importing_loads_no_compiler_and_no_model_library():
    heavy = "{'torch._dynamo', 'triton', 'transformers', 'diffusers'}"
    assert output(sys.executable, "-c", f"import attnkit, sys; print(sys.modules.keys() & {heavy})") == "set()\n"


def test_the_oldest_transformers():
    if not (oldest := ROOT / ".venv" / "transformers").exists():
        pytest.skip("`make test` installs it")
    # It brings its own huggingface_hub, which lacks the pytest plugin of the newer one.
    env = {**os.environ, "PYTHONPATH": str(oldest), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert output(sys.executable, "-c", "import transformers; print(transformers.__version__)", env=env)[:5] == "5.17."
    assert " passed" in output(sys.executable, "-m", "pytest", "tests/test_transformers.py", cwd=ROOT, env=env)


@pytest.mark.parametrize(
    "page",
    [
        str(x.relative_to(ROOT))
        for x in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
        if "```python" in x.read_text()
    ],
)
@pytest.mark.usefixtures("own_registry")
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["out"].isfinite().all()


def test_imports_point_down_the_architectures_table():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Modules")[2]
    rows = [re.findall(r"`([\w/]+)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    places = {f"attnkit.{name.strip('/').replace('/', '.')}.": i for i, row in enumerate(rows) for name in row}

    def row_of(module):
        return places[max((name for name in places if f"{module}.".startswith(name)), key=len)]

    for path in set((ROOT / "src" / "attnkit").rglob("*.py")) - set((ROOT / "src" / "attnkit").glob("__*")):
        module = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for name in {alias.name for alias in node.names} - {"__version__"}:
                    assert row_of(f"{source}.{name}") >= row_of(module), f"{module} imports {source}.{name}"


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in titles], (page.name, anchor)
