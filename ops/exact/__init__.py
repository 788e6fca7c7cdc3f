"""Operations whose result for a row has the same bits in every program. See docs/exact.md."""
