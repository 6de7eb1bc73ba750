import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from helpers import DATA, gaussian
from helpers.checkpoints import MLP, WEIGHTS, save_model
from safetensors.numpy import save_file
from typer.testing import CliRunner

from metrale import bench, gemm, models, runtime
from metrale.bench import check
from metrale.cli import app
from metrale.reference.floats import E4M3


def metrale(*arguments, gpu=True):
    environment = os.environ if gpu else os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "metrale", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture
def model(tmp_path):
    tensors = {f"model.layers.{i}.mlp.up.weight": gaussian(i, 64, 256) for i in range(3)}
    tensors["model.layers.0.odd.weight"] = gaussian(0, 8, 24)
    tensors["model.embed_tokens.weight"] = gaussian(0, 8, 32)
    tensors["model.fp8.weight"] = np.ones((8, 32), E4M3)
    tensors["model.fp8.weight_scale"] = np.ones((), np.float32)
    tensors["model.experts.gate_up_proj"] = gaussian(0, 2, 8, 32)
    tensors["model.norm.weight"] = gaussian(0, 32)
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_check_on_the_seeded_layers():
    run = metrale("check", "--json")
    report = json.loads(run.stdout)
    assert run.returncode == 0
    assert report["same_bytes"] is (True if runtime.is_available() else None)
    assert len(report["kinds"]) == 4
    for kind in report["kinds"]:
        assert 0.07 < kind["weight_error"] <= 0.083
        assert 0 < kind["product_error"] < 2.0**-8
        assert (kind["us"] is not None) == runtime.is_available()


def test_check_without_a_gpu_says_so(model):
    run = metrale("check", model, gpu=False)
    assert run.returncode == 0
    assert "No GPU was used" in run.stdout
    assert [line.split()[:3] for line in run.stdout.splitlines()[2:3]] == [
        ["mlp.up", "3", "64x256"]
    ]
    assert "embed" not in run.stdout
    for name in ("layers.0.odd", "fp8", "experts.gate_up_proj"):
        assert f"Skipped model.{name}" in run.stderr
    assert "3/3" in run.stderr


@pytest.mark.parametrize("vendor", ["modelopt", "compressed-tensors"])
def test_check_takes_quantised_layers_as_they_are(vendor):
    run = CliRunner().invoke(app, ["check", str(DATA / "checkpoints" / vendor), "--json"])
    errors = {kind["kind"]: kind["weight_error"] for kind in json.loads(run.stdout)["kinds"]}
    assert run.exit_code == 0
    assert errors.pop("lm_head") > 0
    assert list(errors.values()) == [None] * 7


@pytest.mark.gpu
def test_check_fails_on_one_wrong_bit(model, monkeypatch):
    def one_bit_off(x, w, real=gemm.linear, **options):
        y = real(x, w, **options)
        if isinstance(y, np.ndarray):
            y.view(np.uint16)[0, 5] ^= 1
        return y

    monkeypatch.setattr(check.gemm, "linear", one_bit_off)
    run = CliRunner().invoke(app, ["check", str(model)])
    assert run.exit_code == 1
    assert "model.layers.2.mlp.up: product" in run.stdout


@pytest.mark.gpu
def test_check_minds_no_nan_payload(tmp_path):
    broken = gaussian(0, 4, 16)
    broken[0, 0] = np.nan
    save_file({"fc.weight": broken}, tmp_path / "model.safetensors")
    assert invoke("check", tmp_path).exit_code == 0


def test_names_from_a_file_stay_text(tmp_path):
    broken = gaussian(0, 4, 16)
    broken[0, 0] = np.nan
    save_file({"[red]\x1b[2J\nname.weight": broken}, tmp_path / "model.safetensors")
    run = metrale("check", tmp_path, gpu=False)
    assert "\x1b" not in run.stdout + run.stderr
    assert r"[red]\x1b[2J\nname" in run.stdout
    (kind,) = json.loads(metrale("check", tmp_path, "--json", gpu=False).stdout)["kinds"]
    assert kind["weight_error"] is None  # JSON has no NaN


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_quantize_then_inspect_then_compare(tmp_path):
    source, a, b = save_model(tmp_path / "source"), tmp_path / "a", tmp_path / "b"
    run = invoke("quantize", source, a, "--ignore", "*.down_proj")
    assert run.exit_code == 0
    assert "Left mlp.down_proj: it was to be ignored.\nQuantised 6 matrices" in run.stdout
    run = invoke("quantize", source, b, "--layout", "modelopt", "--json")
    assert len(json.loads(run.stdout)["quantized"]) == 7

    run = invoke("inspect", b)
    assert run.exit_code == 0
    assert run.stdout.splitlines()[2].split()[:4] == ["mlp.down_proj", "1", "32x48", "NVFP4"]
    assert "modelopt, weights only (W4A16).\nFlagged: nothing." in run.stdout

    assert invoke("compare", a, a).exit_code == 0
    run = invoke("compare", a, b, "--json")
    assert run.exit_code == 1
    assert list(json.loads(run.stdout)["different"]) == [f"{MLP}.down_proj.weight"]
    run = invoke("compare", b, source, "--limit", 2)
    assert run.stdout.count("relative L2 error 0.0") == 2
    assert "... and 5 more\nTensors: 4 the same, 7 different" in run.stdout


def test_quantize_warns_of_experts_that_transformers_would_misread(tmp_path):
    source = save_model(tmp_path / "source", {f"{MLP}.experts.0.w2.weight": gaussian(0, 4, 16)})
    assert "warning" not in invoke("quantize", source, tmp_path / "a").stderr
    run = invoke("quantize", source, tmp_path / "b", "--recipe", "compressed-tensors")
    assert "warning: transformers" in run.stderr


def test_quantize_says_how_much_stays_in_stacks(tmp_path):
    tensors = {f"{MLP}.fc.weight": gaussian(0, 4, 16), f"{MLP}.stack": gaussian(0, 3, 4, 16)}
    run = invoke("quantize", save_model(tmp_path / "source", tensors), tmp_path / "new")
    assert "75% of this model is NOT quantised" in run.stderr


def test_the_checkpoint_commands_keep_a_file_s_text_as_text(tmp_path):
    name = "[red]\x1b[2J\nname"
    tensors = WEIGHTS | {name: np.full((1, 1), np.nan)}
    source = save_model(tmp_path / "source", tensors, model_type=name)
    other = save_model(tmp_path / "other", {name: np.ones((1, 1))})
    for status, *arguments in [
        (0, "quantize", source, tmp_path / "new"),
        (1, "inspect", source),
        (1, "compare", source, other),
    ]:
        run = invoke(*arguments)
        assert run.exit_code == status
        assert "\x1b" not in run.output
        assert r"[red]\x1b[2J\nname" in run.stdout
    assert json.loads(invoke("inspect", source, "--json").stdout)["model_type"] == name
    assert "NaN" not in invoke("compare", source, other, "--json").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "/no/such/folder"], "/no/such/folder does not exist"),
        (["check", "--recipe", "best"], "'best'"),
        (["quantize", DATA / "checkpoints" / "modelopt", "unwritten"], "is quantised already"),
        (["compare", "absent.safetensors", "absent.npy"], "absent.safetensors does not exist"),
        (["bench", "nothing-like-it"], "no case matches"),
        (["bench", "twin.best/n16/k16"], "'best'"),
        (["bench", "gemv"], "need a GPU"),
    ],
)
def test_errors_are_plain(arguments, message):
    run = metrale(*arguments, gpu=False)
    assert run.returncode == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_s_files_may_come_from_windows(tmp_path, encoding):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    (tmp_path / "Tokenizer.JSON").write_text(words.to_str(), encoding)
    (tmp_path / "Chat_Template.jinja").write_text("a", encoding)
    assert models.Tokenizer(tmp_path).chat([]) == [1]


def test_bench_filters():
    assert bench.select([]) == bench.NAMES
    assert bench.select(["w4a4", "gemm.w4a4/m1/"]) == [n for n in bench.NAMES if "w4a4" in n]
    assert bench.select(["gemv*m16/n576"]) == ["gemv.w4a16/m16/n576/k1536"]
    assert bench.select(["gemm.bf16/m7/n9/k24"]) == ["gemm.bf16/m7/n9/k24"]


@pytest.mark.parametrize(
    "name",
    [
        "twin.w4a4/m2/n64/k64",
        "twin.search/n64/k64",
        "twin.fp8kv580/h2/top5",
        "twin.turboquant.qjl/len40",
        pytest.param("eager.fp8kv/h2/top5", marks=pytest.mark.gpu),
        pytest.param("gemm.w4a4/m40/n64/k64", marks=pytest.mark.gpu),
        pytest.param("quantize.single-level/n64/k64", marks=pytest.mark.gpu),
        pytest.param("eager.bf16/m1/n64/k64", marks=pytest.mark.gpu),
        pytest.param("op.swizzle/r8/c64", marks=pytest.mark.gpu),
        pytest.param("op.dequantize/r8/c64", marks=pytest.mark.gpu),
    ],
)
def test_bench_reports_a_case(name):
    (result,) = json.loads(CliRunner().invoke(app, ["bench", name, "--json"]).stdout)
    assert result["case"] == name
    assert result["us"] > 0


def test_doctor_agrees_with_the_runtime():
    findings = json.loads(metrale("doctor", "--json").stdout)
    assert findings["metrale"]["ok"]
    assert findings["kernels"]["ok"] == findings["rule"]["ok"] == runtime.is_available()
    assert findings["ex2"]["ok"] == runtime.is_available()
    assert "the kernels do not" in metrale("doctor", gpu=False).stdout


VENDORS = [DATA / "checkpoints" / name for name in ("modelopt", "compressed-tensors")]


@pytest.mark.parametrize(
    ("closed", "arguments"),
    [
        ("stdout", ["compare", VENDORS[0], VENDORS[0]]),
        ("stdout", ["compare", *VENDORS, "--json"]),
        ("stdout", ["inspect", VENDORS[0]]),
        ("stdout", ["bench", "--list"]),
        ("stdout", ["--help"]),
        ("stderr", ["check", VENDORS[0]]),
        ("stderr", ["compare", "absent.npy", "absent.npy"]),
    ],
)
def test_a_closed_pipe_is_no_verdict(closed, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: pipe}
        run = subprocess.run([sys.executable, "-m", "metrale", *arguments], **streams)
    assert run.returncode == 141
    assert b"Error" not in (run.stderr or b"")


def test_a_crash_is_no_verdict():
    script = "from metrale import cli; cli.app = lambda prog_name: {}['key']; cli.main()"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 2
    assert "KeyError: 'key'" in run.stderr
