import pytest

import xrt
from xrt.config.flags import load_flag_sets, merged

pytestmark = pytest.mark.any_jax


def test_a_later_set_wins_flag_by_flag_and_the_users_own_win_over_all(tmp_path):
    (tmp_path / "a.yaml").write_text("XLA_FLAGS: [--one=1, --two=1, --three]\nSIZE: 1\nSWITCH: true")
    (tmp_path / "b.yaml").write_text("XLA_FLAGS: --two=2  --four=2\nSIZE: 2")
    sets = load_flag_sets([str(tmp_path / name) for name in ("a.yaml", "b.yaml")])
    assert sets == {"XLA_FLAGS": "--one=1 --three --two=2 --four=2", "SIZE": "2", "SWITCH": "true"}
    own = {"XLA_FLAGS": "--three=false --mine", "SIZE": "3", "SWITCH": "", "OTHER": "x"}
    assert merged(sets, own) == {
        "XLA_FLAGS": "--one=1 --two=2 --four=2 --three=false --mine",
        "SIZE": "3",
        "SWITCH": "true",
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "sets no variable"),
        ("- --flag", "must hold a mapping of variables"),
        ("xla_flags: --a", "expected a variable's name"),
        ("XLA_FLAGS: [a=1]", "expected flags such as --name=value, found 'a=1'"),
        ("XLA_FLAGS:", "found 'None'"),
        ("SIZE: [1]", "SIZE: expected one value"),
        ("SIZE: 010", "010 is ambiguous"),
        ("JAX_ENABLE_X64: 1", "is read before a flag set applies"),
    ],
)
def test_a_bad_set_is_named(tmp_path, content, expected):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(xrt.InputError, match=f"mine.yaml.*{expected}"):
        load_flag_sets([str(tmp_path / "mine.yaml")])
