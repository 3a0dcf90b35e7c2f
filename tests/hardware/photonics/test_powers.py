import pytest
import torch

from analognn.hardware import Product
from analognn.hardware.photonics import powers

PRODUCTS = {
    "grouped": Product("", (10, 5, 3, 2), 2, options={"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
    "transposed": Product("", (10, 2, 3, 2), 2, True, {"stride": 2, "padding": 1, "output_padding": 1}),
}


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize(("first", "rows", "channels"), [(0, 30, 10), (10, 5, 4), (25, 5, 2)])
def test_a_convolutions_powers_need_only_the_channels_that_its_rows_read(kind, first, rows, channels, monkeypatch):
    product, patches_of, seen = PRODUCTS[kind], powers.patches_of, []
    monkeypatch.setattr(powers, "patches_of", lambda x, product: seen.append(x.shape[1]) or patches_of(x, product))
    x, matrix = torch.randn(3, 10, 6, 5), torch.randn(product.outputs, rows)
    expected = sum(product(x, matrix[:, at : at + 4], start=first + at) ** 2 for at in range(0, rows, 4))
    torch.testing.assert_close(powers.block_powers(x, [matrix], product, first, 4), expected, rtol=1e-4, atol=1e-4)
    assert seen == [channels]
