"""The drop-ins that are one product each: FlashInfer, TensorRT-LLM and DeepGEMM."""

import itertools

import pytest
import torch

import gemm8
from gemm8.compat import deep_gemm, flashinfer, trtllm, vllm
from gemm8.compat.torch import _scaled_mm
from support import reference
from support.activity import check_each
from support.compare import assert_same_bits
from support.drop_ins import assert_product, operands, refused
from support.formats import BF16, E4M3, FLOATS, FP8, FP16, FP32, ceil_div, name_of
from support.processes import python
from support.tensors import assert_guards_intact, normal, poisoned, uneven


def test_a_drop_in_is_imported_when_it_is_first_named():
    code = "import gemm8; print(gemm8.compat.torch.__name__, hasattr(gemm8.compat, 'cutlass'))"
    assert python("-c", code) == "gemm8.compat.torch False\n"


class TestFlashInfer:
    @pytest.mark.slow
    @pytest.mark.parametrize("types", list(itertools.product(FP8, FP8)), ids=name_of)
    def test_its_shapes_and_types(self, device, types):
        """The CPU leaves out the products of over 100 million terms."""

        def check(shape):
            batch, m, n, k = shape
            a, b, scale_a, scale_b = operands(m, n, k, device, types=types, batch=(batch,))
            parts = batch if b.numel() > 1e8 else 1  # or the reference takes over 10 GB
            for dtype in (BF16, FP16):
                out = flashinfer.bmm_fp8(a, b, scale_a.reshape(()), scale_b.reshape(()), dtype)
                for part, *factors in zip(out.chunk(parts), a.chunk(parts), b.chunk(parts), strict=True):
                    assert_product(part, dtype, *factors, scale_a, scale_b, accumulate="fast")

        shapes = itertools.product((1, 16), (1, 48, 128), (64, 80, 10304), (64, 256, 2688))
        check_each([s for s in shapes if device.type == "cuda" or s[0] * max(s[1], 48) * s[2] * s[3] < 1e8], check)

    @pytest.mark.parametrize("backend", ["cublas", "cudnn", "cutlass", "cute-dsl", "auto"])
    def test_every_back_end_writes_out(self, device, backend):
        arguments, out = operands(48, 80, 256, device, batch=(2,)), poisoned((2, 48, 80), BF16, device)
        assert flashinfer.bmm_fp8(*arguments, BF16, out, backend) is out
        assert_product(out, BF16, *arguments, accumulate="fast")
        assert_guards_intact(out)

    def test_refusals(self, device):
        arguments = operands(4, 8, 16, device, batch=(2,))
        with refused("backend is 'triton'.*'cublas'"):
            flashinfer.bmm_fp8(*arguments, BF16, backend="triton")
        with refused("out is torch.float16"):
            flashinfer.bmm_fp8(*arguments, BF16, out=poisoned((2, 4, 8), FP16, device))


class TestTensorRtLlm:
    OVERLAP, PREFETCH = "TRTLLM_PDL_OVERLAP_RATIO", "TRTLLM_PREFETCH_RATIO"

    @pytest.fixture(autouse=True)
    def _unset(self, monkeypatch):
        monkeypatch.delenv(self.OVERLAP, raising=False)
        monkeypatch.delenv(self.PREFETCH, raising=False)

    @pytest.mark.slow
    @pytest.mark.parametrize(("k", "n"), [(8192, 10240), (8192, 8192), (8192, 57344), (28672, 8192)])
    def test_its_shapes_on_positive_data(self, device, k, n):
        """The CPU keeps K, which decides the error, and takes fewer rows and columns."""
        n, tokens = (n, (8, 228, 2048)) if device.type == "cuda" else (n // 512, (8, 228))
        b, (scale_a, scale_b) = torch.rand(n, k, device=device).to(E4M3).mT, uneven((2,), device)
        for m in tokens:
            a = torch.rand(m, k, device=device).to(E4M3)
            wanted = (a.double() * scale_a * scale_b) @ b.double()
            for dtype in FLOATS:
                out = trtllm.cutlass_scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=dtype)
                assert out.dtype == dtype
                limit = reference.SAME_SIGN_BOUND["precise"] + torch.finfo(dtype).eps / 2
                assert (out - wanted).norm() <= limit * wanted.norm()

    @pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1)], ids=str)
    def test_bias_and_vector_scales(self, device, shape):
        a, b, scale_a, scale_b = operands(20, 48, 144, device, ("row", "row"))
        bias, out = normal((48,), FP16, device), poisoned((20, 48), FP16, device)
        assert trtllm.cutlass_scaled_mm_out(a, b, scale_a.view(shape), scale_b.view(shape), bias, None, out) is out
        assert_product(out, FP16, a, b, scale_a, scale_b, bias)
        assert_guards_intact(out)

    def test_output_types(self, device):
        arguments = operands(8, 32, 64, device)
        assert_product(trtllm.cutlass_scaled_mm(*arguments, None, None), E4M3, *arguments)
        with refused("out_dtype is torch.bfloat16, but out is torch.float16"):
            trtllm.cutlass_scaled_mm_out(*arguments, None, BF16, poisoned((8, 32), FP16, device))

    @pytest.mark.parametrize(
        ("overlap", "prefetch", "wanted"),
        [
            ("", "", (None, None, False)),
            ("-1", "", (-1, None, False)),
            ("0.5", "0", (0.5, 0, False)),
            ("1", "-1.0", (1, -1, True)),
            ("", " 0.25 ", (None, 0.25, True)),
        ],
    )
    def test_the_variables_become_plan_options(self, device, monkeypatch, overlap, prefetch, wanted):
        arguments, seen = operands(8, 256, 1024, device), []
        monkeypatch.setenv(self.OVERLAP, overlap)
        monkeypatch.setenv(self.PREFETCH, prefetch)
        monkeypatch.setattr(trtllm, "scaled_mm", lambda *a, **k: seen.append(k) or gemm8.scaled_mm(*a, **k))
        if device.type == "cuda":
            torch.cuda.synchronize()
        assert_product(trtllm.cutlass_scaled_mm(*arguments, None, BF16), BF16, *arguments)
        assert [(k["overlap"], k["prefetch"], k["constant_b"]) for k in seen] == [wanted]

    @pytest.mark.parametrize("variable", [OVERLAP, PREFETCH])
    @pytest.mark.parametrize("value", ["1.01", "inf", "nan", "half", "0,5"])
    def test_a_bad_variable_is_named(self, device, monkeypatch, variable, value):
        monkeypatch.setenv(variable, value)
        with refused(f"{variable} is '{value}'. Use a number up to 1"):
            trtllm.cutlass_scaled_mm(*operands(8, 32, 64, device), None, BF16)

    def test_the_operator(self, device):
        trtllm.register_operator()
        trtllm.register_operator()
        arguments = operands(8, 32, 64, device)
        out = torch.ops.trtllm.cutlass_scaled_mm(*arguments, bias=None, out_dtype=BF16)
        assert_product(out, BF16, *arguments)

    @pytest.mark.slow
    def test_upstreams_own_operator_is_left_alone(self):
        python(
            "-c",
            "import torch; from gemm8.compat import trtllm\n"
            "assert not hasattr(torch.ops.trtllm, 'cutlass_scaled_mm')\n"
            "torch.library.define('trtllm::cutlass_scaled_mm', '(Tensor mat_a) -> Tensor')\n"
            "torch.library.impl('trtllm::cutlass_scaled_mm', 'cpu', torch.neg)\n"
            "trtllm.register_operator()\n"
            "assert torch.ops.trtllm.cutlass_scaled_mm(torch.ones(1)) == -1",
        )


class TestDeepGemm:
    @pytest.mark.parametrize("m", [1, 130])
    @pytest.mark.parametrize(
        ("of_b", "dtype", "c"), [("block", BF16, None), ("block", BF16, "other"), ("group", FP32, "d")], ids=str
    )
    def test_writes_d(self, device, m, of_b, dtype, c):
        a, b, scale_a, scale_b = operands(m, 576, 640, device, ("group", of_b))
        d, addend = poisoned((m, 576), dtype, device), c and normal((m, 576), dtype, device)
        deep_gemm.fp8_gemm_nt((a, scale_a), (b.mT, scale_b.mT), d, d.copy_(addend) if c == "d" else addend)
        assert_product(d, dtype, a, b, scale_a, scale_b, addend=addend)
        assert_guards_intact(d)

    @pytest.mark.parametrize(
        ("of_b", "options"),
        [
            ("block", {"disable_ue8m0_cast": True, "recipe": None}),
            ("block", {"recipe": (1, 128, 128), "compiled_dims": "mn"}),
            ("group", {"recipe": (1, 1, 128)}),
            ("group", {"recipe_a": (1, 128), "recipe_b": (1, 128), "alpha": -0.3}),
        ],
        ids=str,
    )
    def test_upstreams_further_arguments(self, device, of_b, options):
        a, b, scale_a, scale_b = operands(20, 200, 300, device, ("group", of_b))
        d, c = poisoned((20, 200), FP32, device), normal((20, 200), FP32, device)
        deep_gemm.fp8_gemm_nt((a, scale_a), (b.mT, scale_b.mT), d, c=c, **options)
        assert_product(d, FP32, a, b, scale_a, scale_b.double() * options.get("alpha", 1), addend=c)

    @pytest.mark.parametrize("k", [128, 700])
    def test_packed_ue8m0_scales(self, device, k):
        """Four exponents to an int32, from its low byte, with the rows contiguous as upstream has them."""
        a, b, _, _ = operands(20, 48, k, device)
        groups, pairs, scales = ceil_div(k, 128), [], []
        for data in (a, b.mT):
            exponents = torch.randint(120, 135, (len(data), ceil_div(groups, 4), 4), device=device)
            words = (exponents << torch.arange(0, 32, 8, device=device)).sum(-1).int()
            pairs.append((data, words.mT.contiguous().mT))
            scales.append(2.0 ** (exponents.flatten(1)[:, :groups] - 127.0))
        d = poisoned((20, 48), BF16, device)
        deep_gemm.fp8_gemm_nt(*pairs, d)
        assert_product(d, BF16, a, b, scales[0], scales[1].mT)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"recipe": (1, 1, 128)}, r"the scale of b has shape \[2, 3\]. Use \[200, 3\]"),
            ({"recipe": (1, 1, 32)}, r"the recipe of a is \(1, 32\)"),
            ({"recipe": (1, 128, 128), "recipe_a": (1, 128)}, "or else recipe_a and recipe_b"),
        ],
    )
    def test_a_recipe_must_fit_the_scales(self, device, options, message):
        a, b, scale_a, scale_b = operands(20, 200, 300, device, ("group", "block"))
        with refused(message):
            deep_gemm.fp8_gemm_nt((a, scale_a), (b.mT, scale_b.mT), poisoned((20, 200), BF16, device), **options)

    def test_needs_pairs(self, device):
        a, b, scale_a, _ = operands(2, 8, 128, device)
        with refused("b is not a pair"):
            deep_gemm.fp8_gemm_nt((a, scale_a), b.mT, poisoned((2, 8), BF16, device))


@pytest.mark.slow
def test_all_compile_into_one_graph(device):
    trtllm.register_operator()

    def products(a, b, scale_a, scale_b):
        d = a.new_empty((8, 32), dtype=BF16)
        deep_gemm.fp8_gemm_nt((a, scale_a), (b.mT, scale_b), d)
        return (
            d,
            flashinfer.bmm_fp8(a[None], b[None], scale_a, scale_b, BF16),
            trtllm.cutlass_scaled_mm(a, b, scale_a, scale_b, None, BF16),
            torch.ops.trtllm.cutlass_scaled_mm(a, b, scale_a, scale_b, None, BF16),
            _scaled_mm(a, b, scale_a, scale_b, scale_result=scale_a),
            vllm.cutlass_scaled_mm(a, b, scale_a, scale_b, FP16),
        )

    arguments = operands(8, 32, 64, device)
    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    for pair in zip(compiled(*arguments), products(*arguments), strict=True):
        assert_same_bits(*pair)
