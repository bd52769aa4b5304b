"""Routing problems of any shape, for the property tests."""

from hypothesis import settings, strategies as st
from routing_cases import EMCase

from capsulate.ops import Window

seeded = settings(max_examples=40, derandomize=True, database=None, deadline=None)


@st.composite
def em_cases(draw):
    window = Window(draw(st.integers(0, 3)), draw(st.integers(1, 3)))
    height, width = (draw(st.integers(max(window.size, 1), 7)) for _ in range(2))
    return EMCase(draw(st.integers(1, 4)), height, width, draw(st.integers(1, 9)), draw(st.integers(1, 26)), window)
