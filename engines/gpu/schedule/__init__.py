"""The GPU's schedule chooses a kernel and a launch geometry for each box. It needs no device."""
