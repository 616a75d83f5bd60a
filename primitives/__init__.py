"""Operations, their expressions and the planner. Knows no device."""
