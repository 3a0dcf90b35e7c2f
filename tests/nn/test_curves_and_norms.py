import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from analognn.kernels import use_backend
from analognn.nn import BinaryStep, Clamp, GaussianActivation, LpNorm, MeasuredCurve


@pytest.fixture(autouse=True)
def _reference():
    with use_backend("torch"):
        yield


def test_a_clamp_mixes_numbers_tensors_and_open_ends():
    x = torch.tensor([[-3.0, -3.0], [3.0, 3.0]])
    assert Clamp(0, torch.tensor([1.0, 2.0]))(x).tolist() == [[0, 0], [1, 2]]
    assert Clamp(-math.inf, 1)(x).tolist() == [[-3, -3], [1, 1]]


@pytest.mark.parametrize("shape", [(), (5,), (4, 5), (4, 2, 3), (2, 3, 2, 2, 2)])
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_lp_norm_works_on_any_rank(shape, p):
    x = torch.randn(shape)
    samples = x.flatten(1) if x.dim() > 1 else x.reshape(1, -1)
    expected = torch.nn.functional.normalize(samples, p, eps=1e-4).reshape(shape)
    torch.testing.assert_close(LpNorm(p)(x), expected)
    torch.testing.assert_close(LpNorm(p, unit_max=True)(x), expected / expected.abs().max())
    torch.testing.assert_close(LpNorm(p, "tensor")(x), x / x.flatten().norm(p))
    torch.testing.assert_close(LpNorm(p, "tensor", True)(x), x / x.abs().max())


def test_lp_norm_has_a_floor_and_keeps_zeros():
    assert LpNorm(2)(torch.tensor([1e-6])).item() == pytest.approx(0.01)
    x = torch.zeros(2, 3, requires_grad=True)
    y = LpNorm(2, unit_max=True)(x)
    y.sum().backward()
    assert torch.equal(y, x)
    assert x.grad.isfinite().all()


def test_lp_norm_does_not_overflow_half_precision():
    assert LpNorm(1)(torch.full((128,), 1024.0).half()).tolist() == [1 / 128] * 128


def test_a_binary_step_has_its_surrogate_slope_near_the_threshold():
    step = BinaryStep(torch.nn.Parameter(torch.tensor(0.5)), slope=3, width=0.25)
    x = torch.tensor([0.0, 0.3, 0.5, 0.7, 1.0], requires_grad=True)
    y = step(x)
    y.sum().backward()
    assert y.tolist() == [0, 0, 1, 1, 1]
    assert x.grad.tolist() == [0, 3, 3, 3, 0]
    assert step.threshold.grad == -9


def test_a_gaussian_activation_falls_to_one_over_e_at_its_width():
    assert GaussianActivation(2)(torch.tensor([0.0, -2.0])).tolist() == pytest.approx([1, 1 / math.e])


@given(st.dictionaries(st.integers(-50, 50), st.floats(-10, 10), min_size=2, max_size=30))
def test_a_measured_curve_equals_numpy_in_any_order(points):
    x = torch.cat([torch.linspace(-60, 60, 97), torch.tensor([-math.inf, math.inf, *points])])
    expected = np.interp(x, *zip(*sorted(points.items()), strict=True))
    np.testing.assert_allclose(MeasuredCurve(list(points), list(points.values()))(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ([0], [1], "at least 2 points"),
        ([0, 1], [1, 2, 3], r"shapes \(2,\) and \(3,\)"),
        ([0, 1, 1], [1, 2, 3], "two points at the input 1"),
        ([0, 1], [1, math.nan], "outputs must be a finite number"),
    ],
)
def test_bad_points_are_refused(inputs, outputs, words):
    with pytest.raises(ValueError, match=words):
        MeasuredCurve(inputs, outputs)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "curve.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        curve = MeasuredCurve.from_csv(path, **options)
        return curve.inputs.tolist(), curve.outputs.tolist()

    return read


@pytest.mark.parametrize(
    "content",
    [
        "-1.5,0.25\n0,2\n2,1250.5\n",
        "\ufeff-1.5,0.25\r\n0,2\r\n2,1250.5",
        "V,P\r2,1250.5\r-1.5,0.25\r0,2\r0,2\r",
        "Modulator 7, 25 °C\nPoints,3\n\nV,P\n,\n-1.5, 0.25\n\n0,2,\n# remark\n2,1.2505E+03\n,\n",
        "sep=;\nU (V);P (µW)\n-1,5;0,25\n0;2\n2;1.250,5\n".encode("cp1252"),
        "V\tP\n−1,5\t0,25\n0\t2\n2\t1 250,5\n".encode("utf-16"),
        '"V","P"\n"-1,5","0,25"\n"0","2"\n"2","1250,5"\n',
        'V,P\n-1.5,.25\n+0,2.\n2,"1,250.5"\n',
        "2024 sweep\nV P\n  -1.5   0.25\n   0     2\n   2  1250.5\n",
        "V;P\n-1,5;0,25\n0;2\n2;1\xa0250,5\n".encode("cp1252"),
        "V;P\n-1.5;0.25\n0;2\n2;1’250.5\n".encode("cp1252"),
        b"\x8d\x81 title\nV;P\n-1.5;0.25\n0;2\n2;1\x92250.5\n",  # cp1252 lacks the first two bytes
        b"\x8d\x81 title\nV;P\n-1,5;0,25\n0;2\n2;1\xa0250,5\n",
        "\ufeff-1.5,0.25\n0,2\n2,1250.5\n".encode("utf-16-be"),
        ";V;P\n;-1.5;0.25\n;0;2\n;2;1250.5\n",
    ],
)
def test_a_curve_loads_as_instruments_and_spreadsheets_save_it(read, content):
    assert read(content) == ([-1.5, 0, 2], [0.25, 2, 1250.5])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("x;y\n0;0\n1;1,250\n", r"line 3 .*ambiguous.*decimal="),
        ("x;y\n0;0\n1;1.250\n", r"line 3 .*ambiguous.*decimal="),
        ("x,y\n0,5,1,5\n1,5,2,5\n", r"line 2 .*4 cell.*semicolons"),
        ("0,1,2\n1,2,3\n", r"line 1 .*3 cell"),
        ("0,5;1\n1.5;2\n", r"line 2 .*one mark throughout"),
        ("x,y\n0,1\n1,2\n0,3\n", r"line 4 .*line 2"),
        ("x,y\n0,1\n1,\n2,3\n", r"line 3 .*not two numbers"),
        ("x,y\n0,n/a\n1,2\n2,3\n", r"line 2 .*not two numbers"),
        ("x,y\nO.5,1\n1,2\n2,3\n", r"line 2 .*not two numbers"),
        ("x,y\n0,1\n#DIV/0!,2\n2,3\n", r"line 3 .*not two numbers"),
        ("x,y\n0,1\n1,NaN\n", r"line 3 .*not finite"),
        ("x,y\n0,1\n", r"line 2 .*at least 2"),
        ("0.5\n1.5\n2.5\n", r"line 1 .*not two numbers"),
        ("", "no line holds two numbers"),
        ("\ufeff", "no line holds two numbers"),
        ("0,1\n1,2\n".encode("utf-16-le"), "Save the sheet as CSV"),
        (b"PK\x03\x04\0\0", "Save the sheet as CSV"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(read, content, words):
    with pytest.raises(ValueError, match=r"curve\.csv: .*" + words):
        read(content)


def test_the_decimal_option_settles_a_doubt(read):
    assert read("0;0\n1;1,250\n", decimal=",")[1] == [0, 1.25]
    assert read("0;0\n1;1,250\n", decimal=".")[1] == [0, 1250]


def test_an_oversized_file_is_refused(read):
    with pytest.raises(ValueError, match="limit of 16 MiB"):
        read(b"1" * (2**24 + 1))
