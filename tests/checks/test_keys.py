import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlt_ops_provider.checks.keys import SeenKeys

# In Python, -1 and -2 have the same hash, and so have 0 and 2**61 - 1.
INTEGERS = st.sampled_from([-2, -1, 0, 2**61 - 1, 2**63 - 1, -(2**63)]) | st.integers(0, 30)
ARRAYS = st.lists(INTEGERS, max_size=6).map(lambda keys: np.array(keys, np.int64))
LISTS = st.lists(INTEGERS | st.sampled_from([None, "1", 2**64, (1, "a")]), max_size=6)


@given(st.lists(ARRAYS | LISTS, max_size=12))
def test_packed_keys_behave_as_a_plain_set_does(batches):
    seen, plain = SeenKeys(), set()
    for number, batch in enumerate(batches):
        seen._pack_at = number % 4
        keys = batch if isinstance(batch, list) else batch.tolist()
        repeats = seen.repeats(batch)
        assert repeats.known == {at for at, key in enumerate(keys) if key in plain}
        assert repeats.shared == {at for at, key in enumerate(keys) if key is not None and keys.count(key) > 1}
        seen.add(batch, leaving_out=[0] if keys else [])
        plain |= set(keys[1:]) - {None}
