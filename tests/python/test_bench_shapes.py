"""Which shapes the drawn tables and `gemm8 bench quick` hold. Nothing here runs a product."""

import pytest

from gemm8._bench import drawn
from gemm8._bench.quick import quick_tables
from gemm8._bench.suites import tables_of

TOKENS = {"decode": (1, 64), "ragged": (65, 1500), "large": (2000, 8000), "block": (16, 4100), "epilogue": (700, 9000)}


def drawn_products(suite, seed):
    return [case.product for case in tables_of(suite, seed)[-1].cases]


@pytest.mark.parametrize("suite", TOKENS)
def test_every_seed_gives_distinct_shapes_that_the_peer_takes(suite):
    (least, most), (token_step, unit) = TOKENS[suite], (4, 128) if suite == "block" else (1, 16)
    assert drawn_products(suite, 1) == drawn_products(suite, 1) != drawn_products(suite, 2)
    for seed in range(20):
        products = drawn_products(suite, seed)
        assert len({product.name for product in products}) == 24
        assert all(least <= p.m <= most and p.m % token_step == p.out_width % unit == p.k % unit == 0 for p in products)
        assert products[0].m < 1.5 * least
        assert products[-1].m > most / 1.5


def test_weights_are_models_projections_whole_and_split(monkeypatch):
    assert len(drawn.MODELS) >= 30
    monkeypatch.setattr(drawn, "MODELS", {name: drawn.MODELS[name] for name in ("Llama 3.1 8B", "SigLIP so400m")})
    llama = [((6144 // w, 4096), (4096, 4096 // w), (28672 // w, 4096), (4096, 14336 // w)) for w in (1, 2, 4, 8)]
    siglip = {(3456, 1152), (1728, 1152), (864, 1152), (1152, 1152), (1152, 576), (4304, 1152), (1152, 4304)}
    assert {(p.n, p.k) for p in drawn.products(400, 0, (1, 8000))} == siglip.union(*llama)


@pytest.mark.parametrize(("table", "most"), [(0, 12000), (1, 16)])
def test_small_linears_are_whole_projections_of_narrow_models(table, most):
    assert tables_of("small", 1)[table] == tables_of("small", 1)[table] != tables_of("small", 2)[table]
    widths = {model.width for model in drawn.MODELS.values() if 768 <= model.width <= 2048}
    for seed in range(20):
        cases = tables_of("small", seed)[table].cases
        assert len(set(cases)) == 24
        assert all(widths & {case.n, case.k} and min(case.n, case.k) >= 768 for case in cases)
        assert cases[0].m == 1
        assert most / 1.5 < cases[-1].m <= most


def test_drawn_layers_are_distinct_and_have_a_kernel_for_attention():
    assert tables_of("layer", 1) == tables_of("layer", 1) != tables_of("layer", 2)
    for seed in range(20):
        layers = tables_of("layer", seed)[-1].cases
        assert len({layer.name for layer in layers}) == 24
        assert all(1 <= layer.m <= 32 and layer.foreign_attention and not layer.compiled_peer for layer in layers)


def test_quick_has_llama_at_batch_one_and_every_common_output():
    cases = [(table.title, case) for table in quick_tables(0) for case in table.cases]
    assert len({(title, case.name) for title, case in cases}) == len(cases)
    assert [title.split(",")[0] for title, case in cases if case.name == "Llama 8B, M 1"] == ["model", "layer"]
    outputs = [case.product for title, case in cases if title.startswith("epilogue, MxNxK drawn")]
    assert len({(p.bias, p.gated, p.addend, p.out) for p in outputs}) == 4
