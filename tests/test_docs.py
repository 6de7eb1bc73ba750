"""The docs' examples run, and their links resolve.

A page's blocks of Python run in order. Those whose fence names a need, as in "python torch", run
apart from the others.
"""

import re

import pytest
from helpers import ROOT, only_on_a_gpu

DOCS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *DOCS]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
GPU_LIBRARIES = ("torch", "jax")


def blocks(page):
    return FENCE.findall((ROOT / page).read_text("utf-8"))


def pages_with(fence):
    return [page for page in PAGES if fence in dict(blocks(page))]


def run(page, fence):
    code = "\n".join(text for kind, text in blocks(page) if kind == fence)
    exec(compile(code, page, "exec"), {})


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page)))


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_examples_run(page):
    run(page, "python")


@only_on_a_gpu
@pytest.mark.parametrize(
    ("page", "library"),
    [(page, library) for library in GPU_LIBRARIES for page in pages_with(f"python {library}")],
)
def test_the_examples_with_another_library_run(request, device, page, library):
    request.getfixturevalue(library)
    run(page, f"python {library}")


@pytest.mark.parametrize("page", pages_with("python hub"))
def test_the_examples_with_a_real_model_run(request, page):
    if not request.config.getoption("--real-models"):
        pytest.skip("give --real-models")
    run(page, "python hub")


def test_no_example_is_left_out():
    fences = {kind for page in PAGES for kind, _ in blocks(page) if kind.startswith("py")}
    assert fences <= {"python", *(f"python {need}" for need in ("hub", *GPU_LIBRARIES))}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(DOCS) <= set(links("README.md"))
