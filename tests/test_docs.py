"""The examples and the links in the documentation."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tfflow/weights/README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.usefixtures("shared_estimator")


@pytest.fixture(autouse=True)
def enter_directory_with_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("browser"))
    monkeypatch.chdir(tmp_path)


def run_python_example(page):
    """Executes the only Python code block of `page`, and returns its global variables."""
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    namespace = {}
    exec(code, namespace)
    return namespace


def read_heading_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_readme_command_computes_the_flow_of_the_example_images(run_cli):
    (command,) = re.findall(r"^tfflow (.*examples/.*)$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    run_cli(*shlex.split(command, comments=True))
    flow, valid_mask = tfflow.read_flow("out.flo")
    assert valid_mask.all()
    assert np.abs(flow).max() > 10


@pytest.mark.parametrize("page", ["README.md", "docs/flow.md"])
def test_python_example_computes_the_flow_of_the_example_images(page):
    result = run_python_example(page)["result"]
    assert np.abs(result.flow).max() > 10


def test_keras_example_aligns_images_halves_noise_variance_and_trains_only_its_gate():
    noise_std = 8
    clean_images = np.float32(samples.make_shifted_pair())[:, None]
    noisy_images = np.float32(clean_images + np.random.default_rng(0).normal(0, noise_std, clean_images.shape))
    model = run_python_example("docs/keras.md")["denoiser"]
    clean_residual = (model(list(clean_images)) - clean_images[0])[:, 4:, :-8]
    noisy_residual = (model(list(noisy_images)) - clean_images[0])[:, 4:, :-8]
    assert np.abs(clean_residual).mean() < 1.5
    assert 0.4 < np.var(noisy_residual) / noise_std**2 < 0.6
    assert [weight.name for weight in model.trainable_weights] == ["kernel", "bias"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_links_and_source_paths_exist(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target_path = page.parent / (target or page.name)
        assert target_path.exists(), target
        if anchor:
            assert anchor in read_heading_anchors(target_path), f"{target}#{anchor}"
    for source_path in re.findall(r"`(\w+/[\w/]+\.(?:py|sh|flags))`", text):
        assert any((directory / source_path).exists() for directory in (ROOT, ROOT / "tfflow")), source_path
