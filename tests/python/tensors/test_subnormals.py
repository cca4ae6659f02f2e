"""The shortcuts around subnormals change no bit."""

import json

import fakequant as fq
import numpy as np
import pytest
import reference
import tiny_values
from support import run_python


@pytest.fixture(scope="module")
def expected():
    return tiny_values.fingerprint(reference)


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_each_instruction_set_equals_the_reference(isa, expected):
    if isa not in fq.backend_info()["supported_isas"]:
        pytest.skip(f"this processor has no {isa}")
    source = (
        "import json, fakequant, tiny_values; print(json.dumps(tiny_values.fingerprint(fakequant)))"
    )
    digests = json.loads(run_python(source, FAKEQUANT_ISA=isa))
    assert [name for name in expected if digests[name] != expected[name]] == []


def test_codes_stand_for_the_same_values():
    for name, x, scheme, options in tiny_values.cases():
        x = np.where(np.isnan(x), np.zeros_like(x), x)
        restored = fq.dequantize(fq.quantize(x, scheme, **options))
        expected = fq.fake_quantize(x, scheme, **options)
        np.testing.assert_array_equal(restored.astype("f4"), expected.astype("f4"), name)
