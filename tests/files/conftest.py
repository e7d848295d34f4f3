import pytest

from jaxq.files import strips


@pytest.fixture
def narrow_strips(monkeypatch):
    """Converts every tensor of over 24 columns in strips, as large ones are."""
    for name, value in {"MOST_BYTES_AT_ONCE": 0, "STRIP_BYTES": 1, "NARROWEST_STRIP": 24}.items():
        monkeypatch.setattr(strips, f"_{name}", value)
