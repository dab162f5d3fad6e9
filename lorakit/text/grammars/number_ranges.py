"""Mends two faults in how llguidance 1.9 writes a number that has bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


def _decades() -> Iterator[tuple[str, int, float, float]]:
    """Each sign and exponent of a number such as 1e-05, with the lowest and the highest value that it may have."""
    for exponent in range(-30, 31):
        low = float(f"1e{exponent}")
        high = float(f"10e{exponent}")
        yield "", exponent, low, high
        yield "-", exponent, -high, -low


_DECADES = list(_decades())


@dataclass
class NumberRange:
    lowest: float = -math.inf
    highest: float = math.inf
    open_bounds: set[float] = field(default_factory=set)

    @classmethod
    def of(cls, constraints: list[dict[str, Any]]) -> "NumberRange":
        found = cls()
        for keywords in constraints:
            found.lowest = max([found.lowest, *found._read(keywords, "minimum", "exclusiveMinimum")])
            found.highest = min([found.highest, *found._read(keywords, "maximum", "exclusiveMaximum")])
        return found

    def _read(self, keywords: dict[str, Any], closed_keyword: str, open_keyword: str) -> list[float]:
        bounds = [keywords[closed_keyword]] if closed_keyword in keywords else []
        given = keywords.get(open_keyword, False)
        if given is True:  # draft 4 has a flag, which opens the other bound
            self.open_bounds.update(bounds)
        elif given is not False:
            self.open_bounds.add(given)
            bounds.append(given)
        return bounds

    def __contains__(self, number: float) -> bool:
        return self.lowest <= number <= self.highest and number not in self.open_bounds

    def tightened_bounds(self) -> dict[str, float]:
        """llguidance lets 0 into (0, 0.5]: a whole open bound leaks if the other is less than 1 away. Move it in."""
        tightened: dict[str, float] = {}
        if self.highest - self.lowest >= 1:
            return tightened
        ends = [("exclusiveMinimum", self.lowest, 1), ("exclusiveMaximum", self.highest, -1)]
        for keyword, bound, inwards in ends:
            if bound in self.open_bounds and bound == int(bound):
                tightened[keyword] = bound + inwards * max(1e-9, math.ulp(bound))
        return tightened

    def scientific_terminal(self) -> str:
        """Numbers such as 1e-05 within the range, or "". llguidance leaves them out, and would cut that one to 1."""
        exponents_by_mantissa = defaultdict(list)
        for sign, exponent, low, high in _DECADES:
            if high < self.lowest or self.highest < low:
                continue
            if low in self and high in self:
                mantissas = [rf"{sign}[1-9](\.[0-9]+)?"]
            else:
                mantissas = self._mantissas_inside(sign, exponent)
            written = f"-0?{-exponent}" if exponent < 0 else rf"\+?0?{exponent}"
            for mantissa in mantissas:
                exponents_by_mantissa[mantissa].append(written)
        return " | ".join(
            f"/{mantissa}[eE]({'|'.join(exponents)})/" for mantissa, exponents in exponents_by_mantissa.items()
        )

    def _mantissas_inside(self, sign: str, exponent: int) -> list[str]:
        """For a decade in which the range ends, goes by the first digit."""
        mantissas = []
        for digit in range(1, 10):
            if float(f"{sign}{digit}e{exponent}") in self:
                fraction = "[0-9]+" if float(f"{sign}{digit + 1}e{exponent}") in self else "0+"
                mantissas.append(rf"{sign}{digit}(\.{fraction})?")
        return mantissas
