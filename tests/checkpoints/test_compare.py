import pickle

import numpy as np
import pytest
from helpers import gaussian, relative_error
from helpers.checkpoints import MLP, WEIGHTS, save_model
from safetensors.numpy import save_file
from typer.testing import CliRunner

from metrale import checkpoints, nvfp4
from metrale.checkpoints import CheckpointError, compare
from metrale.checkpoints.layouts import COMPRESSED_TENSORS, MODELOPT
from metrale.cli import app
from metrale.reference.floats import F32

VALUES = gaussian(0, 8, 64)
TENSOR = nvfp4.quantize(VALUES)


@pytest.fixture
def compared(tmp_path):
    def run(actual, expected, **options):
        sides = save_model(tmp_path / "a", actual), save_model(tmp_path / "b", expected)
        return compare(*sides, **options)

    return run


@pytest.mark.parametrize("recipe", ["search", "modelopt", "compressed-tensors"])
def test_one_model_in_both_layouts_is_equal(tmp_path, recipe):
    source = save_model(tmp_path / "source")
    a, b = (
        checkpoints.quantize(source, tmp_path / layout, layout=layout, recipe=recipe).folder
        for layout in ("modelopt", "compressed-tensors")
    )
    for found in (compare(a, b), compare(b, a / "model.safetensors")):
        assert found.equal
        assert set(found.same) == set(WEIGHTS)


def test_input_scales_are_matched_across_the_layouts(compared):
    ours = MODELOPT.tensors("q", TENSOR) | {"q.input_scale": np.array(1 / 3, F32)}
    theirs = COMPRESSED_TENSORS.tensors("q", TENSOR)
    assert compared(ours, theirs | {"q.input_global_scale": np.array([3], F32)}).equal
    found = compared(ours, theirs | {"q.input_global_scale": np.array([4], F32)})
    assert (list(found.different), found.errors) == (["q.input_scale"], {"q.input_scale": 0.25})


def test_a_scale_that_was_renamed_but_not_inverted_is_named(compared):
    renamed = COMPRESSED_TENSORS.tensors("q", TENSOR) | {
        "q.weight_global_scale": TENSOR.global_scale
    }
    found = compared(renamed, MODELOPT.tensors("q", TENSOR))
    assert "inverted global scale" in found.different["q.weight"].causes


def test_a_broken_layer_can_be_compared(compared):
    broken = nvfp4.quantize(VALUES)
    broken.scales[2, 1] = 0xFF
    found = compared(MODELOPT.tensors("q", broken), MODELOPT.tensors("q", TENSOR))
    (difference,) = found.different["q.weight"].differences
    assert (difference.part, difference.first, difference.nans) == ("scales", (2, 1), 1)


def test_a_quantised_layer_against_its_source(compared):
    found = compared(MODELOPT.tensors("q", TENSOR), {"q.weight": VALUES})
    assert str(found.different["q.weight"]) == "the format is NVFP4, expected bfloat16"
    assert found.errors["q.weight"] == pytest.approx(relative_error(TENSOR, VALUES))


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([3, 4.5, np.nan, -np.inf], [3, 4, np.nan, -np.inf], 0.1),
        ([3, np.nan], [3, 4], None),
        ([3, 4], [3, np.nan], None),
        ([3, np.inf], [3, -np.inf], None),
        ([1e-20, 0], [0, 0], None),
        ([3, 4, 0], [3, 4], None),
    ],
)
def test_a_tolerance_bounds_the_relative_error(compared, actual, expected, error):
    sides = {"x": np.array(actual, F32)}, {"x": np.array(expected, F32)}
    assert list(compared(*sides, tolerance=0.099).different) == ["x"]
    found = compared(*sides, tolerance=0.101)
    assert found.close == ({"x": pytest.approx(error)} if error else {})
    assert found.equal == bool(error)


def test_a_tolerance_spans_formats_but_excuses_no_integer_or_missing_tensor(compared):
    assert compared({"x": VALUES.astype(F32)}, {"x": VALUES}, tolerance=0).close == {"x": 0}
    assert compared(MODELOPT.tensors("q", TENSOR), {"q.weight": VALUES}, tolerance=0.1)
    assert not compared({"ids": np.array([1001])}, {"ids": np.array([1000])}, tolerance=0.1)
    assert not compared({"x": VALUES}, {"x": VALUES, "y": VALUES}, tolerance=0.1)


@pytest.mark.parametrize("tolerance", [-1, np.nan, "0.1"])
def test_a_tolerance_is_a_number_that_is_not_negative(compared, tolerance):
    with pytest.raises((TypeError, ValueError), match="tolerance is"):
        compared(WEIGHTS, WEIGHTS, tolerance=tolerance)


def test_the_command_takes_a_tolerance(tmp_path):
    source = save_model(tmp_path / "source")
    arguments = ["compare", str(checkpoints.quantize(source, tmp_path / "new").folder), str(source)]
    runs = [CliRunner().invoke(app, [*arguments, "--tolerance", each]) for each in ("0.1", "0.05")]
    assert [run.exit_code for run in runs] == [0, 1]
    assert "4 the same, 7 within the tolerance, 0 different" in runs[0].stdout


def test_tensors_that_one_side_lacks(compared):
    name = f"{MLP}.up_proj.weight"
    found = compared(WEIGHTS | {name: None, "extra": VALUES}, WEIGHTS)
    assert (found.only_actual, found.only_expected, found.different) == (["extra"], [name], {})
    assert not found


def test_numpy_files(tmp_path):
    arrays = {
        "x": VALUES,
        "ids": np.arange(3),
        "z": np.array([1j], np.complex64),
        "none": VALUES[:0],
    }
    save_file(arrays, tmp_path / "all.safetensors")
    np.savez_compressed(tmp_path / "all.npz", **arrays | {"ids": np.arange(3, dtype=">i8")})
    assert compare(tmp_path / "all.npz", tmp_path / "all.safetensors").equal
    np.savez(tmp_path / "other.npz", **arrays | {"z": -arrays["z"], "none": VALUES[:, :0]})
    assert list(compare(tmp_path / "all.npz", tmp_path / "other.npz").different) == ["none", "z"]

    np.save(tmp_path / "x.npy", np.asfortranarray(VALUES))
    np.savez(tmp_path / "x.npz", named=VALUES)
    assert compare((tmp_path / "x.npy").rename(tmp_path / "X.NPY"), tmp_path / "x.npz").same == [
        "named"
    ]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize(
    "name", ["objects.npy", "objects.npz", "pickle.npy", "pickle.npz", "absent.npy"]
)
def test_no_pickle_is_loaded(tmp_path, name):
    np.save(tmp_path / "objects.npy", np.array([Trap()]))
    np.savez(tmp_path / "objects.npz", np.array([Trap()]))
    for file in ("pickle.npy", "pickle.npz"):
        (tmp_path / file).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(CheckpointError, match=f"{name} (cannot be read|is missing)"):
        compare(tmp_path / name, tmp_path / name)
